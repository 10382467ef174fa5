"""Token log-probs, as sampler, reference and policy all define them: after temperature and suppression,
before top-k and top-p.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightrft.models.attention import take_rows
from lightrft.models.families.base import Family

_SUPPRESSED = -1e9  # finite, so that an entropy never meets 0 x inf
CHUNK_LOGITS = 2**26  # 256 MiB in float32
_BLOCK_LOGITS = 2**22  # how many are exponentiated at once for the entropy


class LogprobOutput(NamedTuple):
    """The log-prob of each completion token, and the entropy of the distribution that it came from."""

    logprobs: Tensor  # [tokens]
    entropy: Tensor  # [tokens], with a gradient only on request


class LogitsHead(nn.Module):
    """An LM head, followed by what the model's own `forward` does to its output."""

    def __init__(self, family: Family, head: nn.Module) -> None:
        super().__init__()
        self.family, self.head = family, head

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [rows, hidden] to [rows, vocabulary]."""
        return self.family.finish_logits(self.head(hidden))


def log_distribution(logits: Tensor, temperature: float, suppressed: Tensor) -> Tensor:
    """Compute log-softmax [rows, vocabulary] in float32, after the temperature and without the `suppressed` ids."""
    scaled = (logits.float() / temperature).index_fill_(-1, suppressed, _SUPPRESSED)
    return scaled.log_softmax(-1) if scaled.requires_grad else torch.log_softmax(scaled, -1, out=scaled)


class _ChosenLogprobs(torch.autograd.Function):
    """Log-probs and entropies in one buffer of the logits' size, forward and back. Autograd would make seven."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor, temperature: float, suppressed: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs = log_distribution(logits, temperature, suppressed)
        blocks = logprobs.split(max(1, _BLOCK_LOGITS // logits.shape[1]))
        entropy = torch.cat([-block.exp().mul_(block).sum(-1) for block in blocks])[rows]
        ctx.save_for_backward(logprobs, rows, tokens)
        ctx.mark_non_differentiable(entropy)
        ctx.temperature = temperature
        return logprobs[rows, tokens], entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (logprobs, rows, tokens), grad_tokens = ctx.saved_tensors, gradients[0] / ctx.temperature
        grad_rows = grad_tokens.new_zeros(len(logprobs)).index_put_((rows,), grad_tokens, accumulate=True)
        grad_logits = logprobs.exp_().mul_(-grad_rows[:, None]).index_put_((rows, tokens), grad_tokens, accumulate=True)
        return grad_logits, None, None, None, None


def score_tokens(
    head: nn.Module,
    hidden: Tensor,
    token_rows: Tensor,
    tokens: Tensor,
    temperature: float,
    suppressed: Tensor,
    vocabulary: int,
    entropy_gradient: bool = False,
) -> LogprobOutput:
    """Compute the log-probs of `tokens` [n]. `token_rows` [n] says which row of `hidden` [rows, width] predicts each.

    One chunk's logits exist at a time, in the backward pass too, and tokens that follow one row share its logits.
    """

    def score(hidden: Tensor, rows: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        if not entropy_gradient:
            return _ChosenLogprobs.apply(head(hidden), rows, tokens, temperature, suppressed)
        logprobs = log_distribution(head(hidden), temperature, suppressed)
        return logprobs[rows, tokens], -(logprobs.exp() * logprobs).sum(-1)[rows]

    def score_with_gradient(hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """With a frozen head, a log-prob's whole gradient is one row [width]. Keeping that saves a recomputation."""
        leaf = hidden.detach().requires_grad_()
        logprobs, entropy = score(leaf, torch.arange(len(tokens), device=tokens.device), tokens)
        (gradient,) = torch.autograd.grad(logprobs.sum(), leaf)
        return logprobs.detach() + ((hidden - hidden.detach()) * gradient).sum(-1), entropy

    size = max(1, CHUNK_LOGITS // vocabulary)
    frees_logits = hidden.requires_grad and len(tokens) > size
    weights = list(head.parameters())
    is_frozen = weights and not entropy_gradient and not any(weight.requires_grad for weight in weights)
    chunks = []
    sorted_rows, order = token_rows.sort(stable=True)  # so that the tokens of one row fall into one chunk
    for chunk_rows, chunk_tokens in zip(sorted_rows.split(size), tokens[order].split(size), strict=True):
        used, rows = chunk_rows.unique(return_inverse=True)
        if not frees_logits:
            chunks.append(score(hidden[used], rows, chunk_tokens))
        elif is_frozen and 2 * len(rows) < 3 * len(used):  # two products for each token, or three for each row
            chunks.append(score_with_gradient(take_rows(hidden, chunk_rows), chunk_tokens))
        else:
            chunks.append(checkpoint(score, hidden[used], rows, chunk_tokens, use_reentrant=False))
    unsorted = order.argsort()
    return LogprobOutput(*(torch.cat(column)[unsorted] for column in zip(*chunks, strict=True)))
