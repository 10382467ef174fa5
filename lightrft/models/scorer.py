"""A network with a scalar head: PPO's critic, and the reward model."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from lightrft.models.adapter import adapter_folder
from lightrft.models.encoder_cache import EncoderCache
from lightrft.models.families.base import Family, Model
from lightrft.models.network import Network, load_model
from lightrft.models.shards import full_tensor
from lightrft.types import Completion, Group, Prompt

HEAD_FILE = "reward_head.safetensors"


class Scorer(Network):
    def __init__(self, family: Family, model: Model, cache: EncoderCache | None) -> None:
        """`model` has lost its output head, so on the plain path its logits are its hidden states."""
        super().__init__(family, model, cache)
        width = family.text_config.hidden_size
        self.scalar = nn.utils.skip_init(nn.Linear, width, 1, device=self.device, dtype=self.dtype)
        for weight in self.scalar.parameters():
            nn.init.zeros_(weight)

    @classmethod
    def load(cls, family: Family, seed: int = 0, checkpointing: bool = False, mapped: bool = False) -> "Scorer":
        model, cache = load_model(family, seed, checkpointing, mapped)
        head = model.get_output_embeddings()
        model.set_submodule(next(name for name, own in model.named_modules() if own is head), nn.Identity())
        scorer = cls(family, model, cache)
        adapter = family.settings.adapter
        for folder in (scorer.source, *([adapter_folder(adapter)] if adapter else [])):
            if (folder / HEAD_FILE).is_file():  # a trained reward model goes on with its head
                scorer.scalar.load_state_dict(load_file(folder / HEAD_FILE))
        return scorer

    @classmethod
    def beside(cls, policy: Network, mapped: bool = False) -> "Scorer":
        """A critic that begins as `policy`, with its own copy of what trains and the very same frozen tensors.

        Its modules are its own, so nothing is switched between the two, which would corrupt a checkpointed backward.
        """
        model = policy.model
        kept: dict[int, object] = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
        if mapped:  # sharding will copy them
            kept |= {id(weight): nn.Parameter(weight.data) for weight in model.parameters() if weight.requires_grad}
        kept[id(model.get_output_embeddings())] = nn.Identity()
        return cls(policy.family, deepcopy(model, kept), policy.cache)

    def head_tensors(self) -> dict[str, Tensor]:
        """The content of `HEAD_FILE`. Every rank must ask together."""
        return {name: full_tensor(weight).to("cpu", copy=True) for name, weight in self.scalar.named_parameters()}

    def forward(self, micro_batch: list[Group]) -> Tensor:
        """The value [tokens] of the state before each of the pack's completion tokens, in float32."""
        if self.shares:
            hidden, places = self.read(micro_batch)
            hidden = hidden[places]
        else:
            hidden = torch.cat([self.read_sample(g.prompt, c) for g in micro_batch for c in g.completions])
        return F.linear(hidden.float(), self.scalar.weight.float(), self.scalar.bias.float())[:, 0].clone()


def as_judged(family: Family, prompt: Prompt, reply: str) -> Completion:
    """One token longer than the reply with its stop, so that its last value has read all of that."""
    return Completion([*family.reply_ids(prompt, reply), family.stop_ids[0]], text=reply)


def last_values(values: Tensor, completions: list[Completion]) -> Tensor:
    ends = torch.tensor([len(completion.token_ids) for completion in completions], device=values.device).cumsum(0)
    return values[ends - 1]
