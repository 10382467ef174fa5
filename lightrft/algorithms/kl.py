"""Schulman's estimators of KL(policy || reference), from both log-probs [tokens] of what the policy sampled."""

from torch import Tensor

from lightrft.algorithms.losses import safe_exp

_LARGEST_ERROR = 0.2


def k1(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The log-ratio, with k2's gradient: its own is 0 on average, and as a loss would hold nothing back."""
    log_ratio = (logprobs - reference).detach()
    return log_ratio + log_ratio * (logprobs - logprobs.detach())


def k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Half the squared log-ratio."""
    return (logprobs - reference).square() / 2


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """`r - log r - 1` with `r = reference / policy`: GRPO's estimator, unbiased and never negative."""
    log_ratio = reference - logprobs
    return safe_exp(log_ratio) - log_ratio - 1


def adapted(coef: float, kl: float, target: float, share_of_horizon: float) -> float:
    """The adaptive KL coefficient of Ziegler et al. (2019). A step counts as one horizon at most, to keep its sign."""
    error = min(max(kl / target - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
    return coef * (1 + error * min(share_of_horizon, 1))
