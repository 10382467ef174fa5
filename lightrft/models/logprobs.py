"""The one log-prob that sampler, reference and policy share: after temperature and the ban, before top-k and top-p."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_BANNED = -1e9  # finite, so that an entropy never meets 0 x inf
CHUNK_LOGITS = 2**26  # 256 MiB in float32
_BLOCK_LOGITS = 2**22  # whose exponentials exist at once


class Scores(NamedTuple):
    logprobs: Tensor  # [tokens]
    entropy: Tensor  # [tokens], with a gradient only on request


def log_distribution(logits: Tensor, temperature: float, banned: Tensor) -> Tensor:
    """[rows, vocabulary] in float32."""
    scaled = (logits.float() / temperature).index_fill_(-1, banned, _BANNED)
    return scaled.log_softmax(-1) if scaled.requires_grad else torch.log_softmax(scaled, -1, out=scaled)


class _ChosenLogprobs(torch.autograd.Function):
    """Log-probs and entropies in one buffer of the logits' size, forward and back. Autograd would make seven."""

    @staticmethod
    def forward(
        context: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, banned: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs = log_distribution(logits, temperature, banned)
        blocks = logprobs.split(max(1, _BLOCK_LOGITS // logits.shape[1]))
        entropy = torch.cat([-block.exp().mul_(block).sum(-1) for block in blocks])[rows]
        context.save_for_backward(logprobs, rows, tokens)
        context.mark_non_differentiable(entropy)
        context.temperature = temperature
        return logprobs[rows, tokens], entropy

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (logprobs, rows, tokens), of_tokens = context.saved_tensors, given[0] / context.temperature
        of_rows = of_tokens.new_zeros(len(logprobs)).index_put_((rows,), of_tokens, accumulate=True)
        of_logits = logprobs.exp_().mul_(-of_rows[:, None]).index_put_((rows, tokens), of_tokens, accumulate=True)
        return of_logits, None, None, None, None


def score_tokens(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    places: Tensor,
    tokens: Tensor,
    temperature: float,
    banned: Tensor,
    vocabulary: int,
    entropy_gradient: bool = False,
) -> Scores:
    """Score `tokens` [n], each after the row of `hidden` [rows, width] that `places` [n] names.

    One chunk's logits exist at a time, in the backward pass too, and tokens that follow one row share its logits.
    """

    def score(hidden: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        if not entropy_gradient:
            return _ChosenLogprobs.apply(head(hidden), rows, tokens, temperature, banned)
        logprobs = log_distribution(head(hidden), temperature, banned)
        return logprobs[rows, tokens], -(logprobs.exp() * logprobs).sum(-1)[rows]

    size = max(1, CHUNK_LOGITS // vocabulary)
    recompute = hidden.requires_grad and len(tokens) > size
    chunks = []
    for own_places, own_tokens in zip(places.split(size), tokens.split(size), strict=True):
        used, rows = own_places.unique(return_inverse=True)
        inputs = hidden[used], rows, own_tokens
        chunks.append(checkpoint(score, *inputs, use_reentrant=False) if recompute else score(*inputs))
    return Scores(*(torch.cat(column) for column in zip(*chunks, strict=True)))
