"""Loss aggregation: the weight [n] of each completion's tokens, from all the `lengths` [n] of an update.

They are fixed before the update is split among micro-batches and ranks, so no split can change the gradient.
"""

import torch
from torch import Tensor


def sequence_mean(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """A mean over each completion's tokens, and then over completions."""
    return 1 / (lengths * len(lengths))


def token_mean(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """A mean over all the tokens of the update."""
    return torch.full(lengths.shape, 1 / int(lengths.sum()))


def constant(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """Dr. GRPO's: a sum over a constant, so that no completion's length matters."""
    return torch.full(lengths.shape, 1 / (len(lengths) * max_new_tokens))
