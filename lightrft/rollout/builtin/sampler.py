"""Token sampling, with noise that is a pure function of the sample's seed and of how many tokens it has sampled.

So batching cannot change a sample, and no generator has state to save.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lightrft.config.rollout import Sampling
from lightrft.models.logprobs import log_distribution
from lightrft.models.policy import Policy

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
_GOLDEN, _MIX_1, _MIX_2 = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shift(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & (2 ** (64 - by) - 1)  # torch shifts the sign in


def _random_bits(seeds: Tensor, counter: Tensor) -> Tensor:
    bits = seeds + (counter + 1) * _GOLDEN
    bits = (bits ^ _shift(bits, 30)) * _MIX_1
    bits = (bits ^ _shift(bits, 27)) * _MIX_2
    return bits ^ _shift(bits, 31)


def sample_seeds(group_seed: int, samples: int) -> list[int]:
    """Derive a seed for each of a group's samples."""
    return _random_bits(torch.tensor(group_seed), torch.arange(samples)).tolist()


@dataclass(frozen=True)
class Sampler:
    """Turns logits into tokens. At a completion's first token, `begin_suppress_tokens` replace the others."""

    sampling: Sampling
    suppress_tokens: Tensor
    begin_suppress_tokens: Tensor
    # For speech, the logits are those of the ids from `first_id` on, and the mask [slots, logits] alone suppresses.
    suppress_by_slot: Tensor | None = None
    first_id: int = 0

    @classmethod
    def for_policy(cls, policy: Policy, sampling: Sampling) -> Self:
        """The sampler that suppresses what the policy's own log-probs do."""
        if policy.speech_ids is None:
            return cls(sampling, policy.suppress_tokens, policy.begin_suppress_tokens)
        no_tokens = policy.suppress_tokens[:0]
        return cls(sampling, no_tokens, no_tokens, policy.suppress_by_slot, policy.speech_ids.start)

    def sample(
        self, logits: Tensor, seeds: Tensor, num_actions: Tensor, is_first: bool = False, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits [rows, vocabulary], seeds and the tokens sampled so far [samples] -> tokens and log-probs [samples].

        `rows` [samples] says which row each sample draws from. By default each has its own.
        """
        rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
        if (masks := self.suppress_by_slot) is not None:
            # The first samples are the rows' own, unless all are at their first token.
            logits = logits.masked_fill(masks[num_actions[: len(logits)] % len(masks)], -math.inf)
        sampling, suppressed = self.sampling, self.begin_suppress_tokens if is_first else self.suppress_tokens
        logprobs = log_distribution(logits, sampling.temperature or 1.0, suppressed)
        fire = getattr(sampling, "fire", None)
        if is_first and fire:  # FIRE sampling: like top-k, it changes the token and not its log-prob
            candidates = _truncate(log_distribution(logits, fire.temperature, suppressed), fire.top_k, 1.0)
            tokens = _gumbel_max(candidates, rows, _random_bits(seeds, num_actions))
        elif sampling.temperature:
            candidates = _truncate(logprobs, sampling.top_k, sampling.top_p)
            tokens = _gumbel_max(candidates, rows, _random_bits(seeds, num_actions))
        else:
            tokens = logprobs.argmax(-1)[rows]
        return tokens + self.first_id if self.first_id else tokens, logprobs[rows, tokens]


def _truncate(logprobs: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Apply top-k, and then top-p to what is left. Tokens that tie with the last one stay too."""
    likeliest = logprobs
    if top_k and top_k < logprobs.shape[1]:
        likeliest = logprobs.topk(top_k).values
        logprobs = logprobs.masked_fill(logprobs < likeliest[:, -1:], -math.inf)
    if top_p < 1:
        threshold = _last_needed(likeliest, top_p * logprobs.exp().sum(-1, keepdim=True).double())
        logprobs = logprobs.masked_fill(logprobs < threshold, -math.inf)
    return logprobs


def _last_needed(logprobs: Tensor, mass: Tensor) -> Tensor:
    """The log-prob [rows, 1] at which the probabilities, summed from the likeliest down, reach `mass` [rows, 1].

    This is a radix select, which needs no sort and no read by the host. The bits of positive floats are ordered as the
    floats are, so a histogram of the probabilities by their leading bits gives those of the answer, and so on.
    """
    width = min(16, logprobs.shape[1].bit_length())  # of a digit, in bits
    bits, probabilities = logprobs.abs().view(torch.int32), logprobs.exp().double()
    answer = torch.zeros_like(bits[:, :1])
    for shift in reversed(range(0, 31, width)):
        digits = (bits >> shift).bitwise_and_(2**width - 1).long()
        histogram = probabilities.new_zeros(len(bits), 2 ** min(width, 31 - shift)).scatter_add_(
            1, digits, probabilities
        )
        is_before = histogram.cumsum(-1) < mass
        digit = is_before[:, :-1].sum(-1, keepdim=True)  # the last one, if they never reach it
        answer += digit << shift
        if shift:
            mass = mass - histogram.mul_(is_before)[:, :-1].sum(-1, keepdim=True)
            probabilities.masked_fill_(digits != digit, 0)
    return -answer.view(torch.float32)  # NaN if they never reach it, and no log-prob is less than that


def _gumbel_max(logprobs: Tensor, rows: Tensor, seeds: Tensor) -> Tensor:
    """Sample exactly, first a block of the vocabulary and then a token in it, which needs little noise.

    Inverting the cumulative distribution would need less still, but rounding moves all of its edges at once.
    """
    vocabulary = logprobs.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    probabilities = logprobs.new_empty(len(logprobs), side * side)
    torch.exp(logprobs, out=probabilities[:, :vocabulary])  # no noise is large enough to lift one that underflows
    probabilities[:, vocabulary:].zero_()
    blocks = probabilities.view(-1, side, side)
    bits = _random_bits(seeds[:, None], torch.arange(2 * side, device=seeds.device))
    noise = -(-((_shift(bits, 12).double() + 0.5) / 2**52).log()).log()  # [samples, 2 * side]
    block = (blocks.sum(-1).log()[rows] + noise[:, :side]).argmax(-1)
    return block * side + (blocks[rows, block].log() + noise[:, side:]).argmax(-1)
