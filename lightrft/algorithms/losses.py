"""Per-token losses. A tensor is [tokens], the completions end to end with no padding, unless it is `lengths` [n].

A policy loss returns its values, and where its clip acted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_LOG_RATIO = 20.0


class Bounds(NamedTuple):
    low: float = 0.2
    high: float = 0.2
    dual: float | None = None
    drift_coef: float = 0.1
    drift_cap: float = 2.0
    beta: float = 0.1


def safe_exp(log_ratio: Tensor) -> Tensor:
    """exp, continued along its tangent past e^20: finite, and its gradient still points the right way."""
    bounded = log_ratio.clamp(max=_LARGEST_LOG_RATIO)
    return bounded.exp() * (1 + log_ratio - bounded)


def clip(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """PPO's `-min(ratio A, clip(ratio) A)`."""
    return _clipped(safe_exp(logprobs - old), advantages, bounds)


def gspo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The same clip, on the geometric mean of a completion's ratios."""
    return _clipped(safe_exp(_sequence_mean(logprobs - old, lengths)), advantages, bounds)


def gmpo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The geometric mean of ratios that are each clipped first, in log space."""
    bounded, clipped = _clipped_log(logprobs - old, advantages, -bounds.low, bounds.high)
    return -advantages * safe_exp(_sequence_mean(bounded, lengths)), clipped


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """The clipped ratio is only a weight, so every token keeps a gradient."""
    ratio = safe_exp(logprobs.detach() - old)
    weight = ratio.clamp(1 - bounds.low, 1 + bounds.high)
    return -weight * advantages * logprobs, weight != ratio


def cpgd(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """A clipped policy gradient with no ratio, and a pull towards the old policy."""
    least = math.log1p(-bounds.low) if bounds.low < 1 else -math.inf
    bounded, clipped = _clipped_log(logprobs - old, advantages, least, math.log1p(bounds.high))
    drift = (safe_exp(logprobs.detach() - old) - 1).clamp(max=bounds.drift_cap) * logprobs
    return -advantages * bounded + bounds.drift_coef * drift, clipped


def webrl(logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    """`(beta log ratio - A)^2` of a whole action, on each of its tokens. The old policy is the last phase's."""
    log_ratio = _sums(logprobs - old, lengths).repeat_interleave(lengths)
    return (bounds.beta * log_ratio - advantages).square(), torch.zeros_like(old)


def _clipped(ratio: Tensor, advantages: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    raised, lowered = ratio.clamp(max=1 + bounds.high), ratio.clamp(1 - bounds.low, bounds.dual)
    bounded = torch.where(advantages > 0, raised, lowered)
    return -bounded * advantages, (bounded != ratio) & (advantages != 0)


def _clipped_log(log_ratio: Tensor, advantages: Tensor, least: float, most: float) -> tuple[Tensor, Tensor]:
    bounded = torch.where(advantages > 0, log_ratio.clamp(max=most), log_ratio.clamp(min=least))
    return bounded, (bounded != log_ratio) & (advantages != 0)


def _sequence_mean(values: Tensor, lengths: Tensor) -> Tensor:
    """Each token gets its completion's mean as its value and keeps its own gradient, so it can be masked alone."""
    return (_sums(values.detach(), lengths) / lengths).repeat_interleave(lengths) + (values - values.detach())


def _sums(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([own.sum() for own in values.split(lengths.tolist())])


def value_loss(values: Tensor, old: Tensor, returns: Tensor, bound: float | None) -> Tensor:
    """Half the squared error, or that of the value clipped near its old one where that is larger."""
    bounded = values if bound is None else values.clamp(old - bound, old + bound)
    return torch.maximum((values - returns).square(), (bounded - returns).square()) / 2


def outcome_loss(logits: Tensor, outcomes: Tensor, lengths: Tensor) -> Tensor:
    """WebRL's critic: the cross-entropy of a state's value, which is that before its action's first token."""
    of_states = logits[lengths.cumsum(0) - lengths].repeat_interleave(lengths)
    return torch.nn.functional.binary_cross_entropy_with_logits(of_states, outcomes, reduction="none")


def importance_weights(log_ratio: Tensor, lengths: Tensor, level: str, cap: float) -> Tensor:
    """Truncated importance sampling: `min(policy / sampler, cap)`, of each token or of its whole completion."""
    if level == "none":
        return torch.ones_like(log_ratio)
    if level == "sequence":
        log_ratio = _sums(log_ratio, lengths).repeat_interleave(lengths)
    return log_ratio.clamp(max=math.log(cap)).exp()
