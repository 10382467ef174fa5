"""The policy: a network whose head gives each completion token's log-prob."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightrft.models.attention import take_rows
from lightrft.models.families.base import Family
from lightrft.models.kernels.linear import LinearSlice
from lightrft.models.loading import load_model
from lightrft.models.logprobs import LogitsHead, LogprobOutput, score_tokens
from lightrft.models.network import Network
from lightrft.models.prefill_cache import Prefill, has_text_completions, hidden_states_after
from lightrft.types import Completion, Group, Prompt, completions_of


class _Slot(NamedTuple):
    """The tokens that are valid at one position of a frame of speech."""

    ids: slice  # from the first of them to the last, counted from the first of all speech tokens
    suppressed: Tensor  # the others in between, counted from the slot's first


class Policy(Network):
    """The model being trained: a Hugging Face model with its LM head, and the token ids that it may never sample."""

    def __init__(self, family: Family, seed: int = 0, checkpointing: bool = False, mapped: bool = False) -> None:
        super().__init__(family, load_model(family, seed, checkpointing, mapped))
        self.suppress_tokens = self._tensor(family.suppress_tokens)
        # All that are suppressed at a completion's first token.
        self.begin_suppress_tokens = self._tensor(family.suppress_tokens + family.begin_suppress_tokens)
        # A model that speaks uses a small part of its vocabulary, and no other logits are computed.
        masks = family.suppress_by_slot
        self.speech_ids = None if masks is None else _valid_span(np.logical_and.reduce(masks))
        self.suppress_by_slot = None if masks is None else torch.tensor(masks[:, self.speech_ids], device=self.device)
        self.slots = [] if masks is None else list(map(self._slot, masks[:, self.speech_ids]))
        # A step's prompts as the present weights compute them, for the sampler and then for the update.
        self.kept_prefills: dict[Prompt, Prefill] = {}

    @property
    def head(self) -> nn.Linear:
        """The LM head."""
        head: nn.Linear = self.model.get_output_embeddings()
        return head

    @property
    def logits(self) -> nn.Module:
        """The module from hidden states to logits: the LM head, and any scale or soft cap after it.

        For a model that speaks, it gives only those of `speech_ids`.
        """
        head = self.head if self.speech_ids is None else LinearSlice(self.head, self.speech_ids)
        return LogitsHead(self.family, head)

    def forward(
        self,
        micro_batch: list[Group],
        temperature: float = 1.0,
        entropy_gradient: bool = False,
        all_tokens: bool = False,
    ) -> LogprobOutput:
        """Compute the log-probs and entropies [actions] of all the micro-batch's completions, end to end.

        With `all_tokens`, the log-probs are [actions, vocabulary], at temperature 1 and with no token suppressed.
        """
        options: dict[str, Any] = {"temperature": temperature, "entropy_gradient": entropy_gradient}
        score = partial(_score_all_tokens if all_tokens else self._score, **options)
        if self.shares_prompts:
            batch = self.pack(micro_batch)
            prefills = self._prefills(micro_batch) if has_text_completions(micro_batch) else []
            hidden = hidden_states_after(prefills, self, batch) if prefills else self.hidden_states(batch)
            completions, vocabulary = completions_of(micro_batch), self.head.out_features
            return score(self.logits, hidden, batch.output_rows, batch.action_ids, completions, vocabulary=vocabulary)
        scores = []
        for group in micro_batch:
            for completion in group.completions:
                logits = self.forward_sample(group.prompt, completion)
                rows, ids = torch.arange(len(logits), device=self.device), self._tensor(completion.action_ids)
                scores.append(score(nn.Identity(), logits, rows, ids, [completion], vocabulary=logits.shape[1]))
        return LogprobOutput(*(torch.cat(column) for column in zip(*scores, strict=True)))

    def _prefills(self, micro_batch: list[Group]) -> list[Prefill]:
        """Return a kept pass over each group's prompt, or none at all."""
        prefills, prompts = self.kept_prefills, [group.prompt for group in micro_batch]
        if torch.is_grad_enabled():  # one backward pass frees their activations, and an update outdates them
            self.kept_prefills = {}
        return [prefills[prompt] for prompt in prompts] if prefills.keys() == set(prompts) else []

    def _score(
        self, head: nn.Module, hidden: Tensor, rows: Tensor, ids: Tensor, completions: list[Completion], **options: Any
    ) -> LogprobOutput:
        """Call `score_tokens`, and again for each completion's first action if more is suppressed there."""
        if self.family.scores_suppressed:
            return score_tokens(head, hidden, rows, ids, suppressed=self._tensor([]), **options)
        if self.speech_ids is not None:
            inputs = hidden if self.shares_prompts else hidden[:, self.speech_ids]  # the fallback's are logits
            return self._score_by_slot(head, inputs, rows, ids - self.speech_ids.start, completions, options)
        scores = score_tokens(head, hidden, rows, ids, suppressed=self.suppress_tokens, **options)
        if not self.family.begin_suppress_tokens:
            return scores
        starts = self._tensor([0, *accumulate(completion.action_count for completion in completions[:-1])])
        first = score_tokens(head, hidden, rows[starts], ids[starts], suppressed=self.begin_suppress_tokens, **options)
        return LogprobOutput(*(whole.index_copy(0, starts, part) for whole, part in zip(scores, first, strict=True)))

    def _slot(self, is_suppressed: np.ndarray) -> _Slot:
        ids = _valid_span(is_suppressed)
        return _Slot(ids, self._tensor(np.flatnonzero(is_suppressed[ids]).tolist()))

    def _score_by_slot(
        self,
        head: nn.Module,
        hidden: Tensor,
        rows: Tensor,
        ids: Tensor,
        completions: list[Completion],
        options: dict[str, Any],
    ) -> LogprobOutput:
        """Score the actions at each slot of a frame, and compute only the logits of that slot's tokens."""
        slots = torch.cat([torch.arange(completion.action_count) for completion in completions]) % len(self.slots)
        order, scores = slots.argsort(stable=True).to(ids.device), []
        for own, slot in zip(order.split(slots.bincount().tolist()), self.slots, strict=False):
            slot_head, inputs = head, hidden
            if isinstance(head, LogitsHead):
                slot_head = LogitsHead(self.family, LinearSlice(head.head, slot.ids))
            else:
                inputs = hidden[:, slot.ids]
            # All slots together may keep no more logits for the backward pass than one chunk has.
            options["vocabulary"] = (slot.ids.stop - slot.ids.start) * len(self.slots)
            tokens = (ids[own] - slot.ids.start).clamp(min=0)  # a micro-batch that only pads a rank's has the id 0
            scores.append(score_tokens(slot_head, inputs, rows[own], tokens, suppressed=slot.suppressed, **options))
        return LogprobOutput(*(torch.cat(column)[order.argsort()] for column in zip(*scores, strict=True)))


def _valid_span(is_suppressed: np.ndarray) -> slice:
    """The ids from the first that is not suppressed to the last."""
    valid = np.flatnonzero(~is_suppressed)
    return slice(int(valid[0]), int(valid[-1]) + 1)


def _score_all_tokens(head: nn.Module, hidden: Tensor, rows: Tensor, *_: Any, **__: Any) -> LogprobOutput:
    logprobs = head(take_rows(hidden, rows)).float().log_softmax(-1)
    return LogprobOutput(logprobs, torch.special.entr(logprobs.detach().exp()).sum(-1))
