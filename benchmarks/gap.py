"""The sampler-trainer gap in bfloat16, as it is and under wrong attention masks, beside the guard's bound."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

import lightrft
from lightrft.data.dataset import Dataset
from lightrft.models import attention
from lightrft.models.families import load_family
from lightrft.models.policy import Policy
from lightrft.rollout import make_engine
from lightrft.rollout.gap import GAP_BOUNDS
from lightrft.types import completions_of

# Each changes a right mask [completion tokens, prompt + completion tokens], given the prompt's length.
WRONG_MASKS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "completions see earlier ones of their group": lambda mask, prompt: torch.ones_like(mask).tril(prompt),
    "tokens see the next one": lambda mask, prompt: mask | torch.ones_like(mask).tril(prompt + 1).triu(prompt + 1),
    "completions do not see their prompt": lambda mask, prompt: mask & (torch.arange(mask.shape[1]) >= prompt),
}


def _wrong_mask(change: Callable[[Tensor, int], Tensor], prompt: int, block: list[int], device: torch.device) -> Tensor:
    causal = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in block))
    return change(torch.nn.functional.pad(causal, (prompt, 0), value=True), prompt).to(device)


@torch.no_grad()
def measure_gaps(config: lightrft.Config) -> dict[str, float]:
    """Sample one step's groups, and score them with the right mask and with each wrong one."""
    policy = Policy(load_family(config.model))
    dataset = Dataset(config.data.train, "data.train", config.data, policy.family)
    rows = list(range(config.rollout.prompts))
    groups = make_engine(policy, config).sample(list(map(dataset.prompt, rows)), rows, config.rollout)
    sampled = torch.tensor([value for completion in completions_of(groups) for value in completion.logprobs])
    print(f"{len(sampled)} tokens after prompts of {len(groups[0].prompt.token_ids)}")

    def gap() -> float:
        scored = torch.cat([policy([group], config.rollout.temperature).logprobs.cpu() for group in groups])
        return float((scored - sampled).abs().mean())

    gaps = {"the guard's bound": GAP_BOUNDS[policy.dtype], "the right mask": gap()}
    for name, change in WRONG_MASKS.items():
        with mock.patch.object(attention, "_block_mask", partial(_wrong_mask, change)):
            gaps[name] = gap()
    return gaps


def main() -> None:
    """Print the gaps for a config's model and first rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    for name, gap in measure_gaps(lightrft.Config.load(args.config, ["model.dtype=bfloat16", *args.overrides])).items():
        print(f"{gap:.3f}  {name}")


if __name__ == "__main__":
    main()
