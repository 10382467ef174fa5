"""Check the shared-prompt attention mask on the run's own device and dtype, before any step.

In bfloat16 the sampler and the trainer differ by rounding, and a mask that is wrong in a few keys of a long prompt
can hide in that gap. Here the sequences are short, so that one wrong key moves the output far more than rounding.
"""

from typing import Any

import torch

from lightrft.errors import RunError
from lightrft.models.attention import MicroBatchLayout, head_size

_GROUPS = [(3, [2, 3]), (2, [4])]  # each prompt's length and its completions': one block of several, and one alone
_TOLERANCE = 0.03  # rounding gives under 0.01, and one wrong key over 0.1


@torch.no_grad()
def check_attention_mask(text_config: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless each token attends to its prompt and its own completion so far, and to nothing else."""
    visible: list[list[int]] = []  # for each token
    for prompt_length, completion_lengths in _GROUPS:
        prompt = range(len(visible), len(visible) + prompt_length)
        visible += [list(prompt[: count + 1]) for count in range(prompt_length)]
        for length in completion_lengths:
            start = len(visible)
            visible += [[*prompt, *range(start, start + count + 1)] for count in range(length)]

    # The model's head size, so that torch chooses the kernels that it will choose in training.
    size = head_size(text_config)
    values = torch.randn(len(visible), size, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    expected = torch.stack([values[keys].float().mean(0) for keys in visible])  # equal keys give equal weights
    values = values.to(device)[None, None]
    zeros = torch.zeros_like(values)
    attended = MicroBatchLayout(_GROUPS, device).attend(0, zeros, zeros, values, 1.0)[0, 0].float().cpu()
    if not (attended - expected).abs().max() < _TOLERANCE:
        raise RunError(
            f"Attention over shared prompts applies a wrong mask on {device} with torch {torch.__version__}. "
            "Set model.share_prompts=false, and please report it."
        )
