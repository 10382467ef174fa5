"""An algorithm: five small functions, which a preset names and a user may replace, and how they combine."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightrft.algorithms import advantages, aggregation, kl, losses
from lightrft.config import Config, importance_level
from lightrft.config.presets import check_algorithm, resolve
from lightrft.errors import UserError, suggestion
from lightrft.userfile import load_function, names_a_file

Part = Callable[..., Any]
Tokens = dict[str, Tensor]  # columns [tokens]: sampled, old, reference, entropy, values, advantages, returns, chosen

_ARGUMENTS = {
    "advantage": "rewards",
    "loss": "logprobs, old_logprobs, advantages, lengths",
    "aggregation": "lengths, max_new_tokens",
    "kl": "logprobs, reference_logprobs",
    "filter": "rewards",
}
_BUILT_IN: dict[str, dict[str, Part]] = {
    "advantage": {own.__name__: own for own in (advantages.group_norm, advantages.group_mean, advantages.rloo)}
    # These go on token by token, or turn by turn.
    | {"reinforce": torch.clone, "reinforce_baseline": advantages.group_mean, "gae": torch.clone, "webrl": torch.clone},
    "loss": {name: getattr(losses, name) for name in ("clip", "gspo", "gmpo", "cispo", "cpgd", "webrl")},
    "aggregation": {o.__name__: o for o in (aggregation.sequence_mean, aggregation.token_mean, aggregation.constant)},
    "kl": {own.__name__: own for own in (kl.k1, kl.k2, kl.k3)},
    "filter": {"all": lambda rewards: True, "mixed": advantages.is_mixed},
}


class Algorithm:
    def __init__(self, config: Config, parts: Mapping[str, Part] | None = None, is_float32: bool = True) -> None:
        """`parts` replace the config's, by the keys of `_ARGUMENTS`."""
        config, parts = config.model_copy(deep=True), dict(parts or {})
        for role, function in parts.items():
            if role not in _ARGUMENTS:
                raise UserError(f"An algorithm has no part '{role}'. {suggestion(str(role), _ARGUMENTS)}")
            owner, key = (config.algorithm.kl, "estimator") if role == "kl" else (config.algorithm, role)
            setattr(owner, key, f"python:{getattr(function, '__name__', type(function).__name__)}")
        check_algorithm(config)
        self.settings, self.preset = config.algorithm, resolve(config)
        self.max_new_tokens, self.importance_level = config.rollout.max_new_tokens, importance_level(config)
        names = {role: getattr(self.preset, "kl_estimator" if role == "kl" else role) for role in _ARGUMENTS}
        self.parts = {role: _own(role, parts[role]) if role in parts else _find(role, names[role]) for role in names}
        clip = self.preset.clip_low, self.preset.clip_high, self.settings.clip.dual
        self.bounds = losses.Bounds(*clip, self.settings.drift.coef, self.settings.drift.cap, self.settings.webrl.beta)
        self.success = config.agent.success if config.agent else math.nan
        self.kl_coef = self.preset.kl_coef  # the only state: `adapt_kl` moves it
        self.is_webrl = self.preset.advantage == "webrl"
        self.has_critic = self.is_webrl or self.preset.advantage == "gae"
        self.has_kl_in_reward = bool(self.kl_coef) and self.preset.kl_place == "reward"
        # Its log-probs then stand for the old policy's.
        self.trusts_sampler = config.rollout.is_on_policy and is_float32

    @property
    def needs_old(self) -> bool:
        """Whether the advantages or the mask wait for a pass of the policy."""
        return (self.has_kl_in_reward and not self.trusts_sampler) or self.settings.entropy.top_share < 1

    @property
    def needs_advantage(self) -> bool:
        """Whether a group with no advantage gives no gradient and decides nothing, so that it can be left out."""
        has_own_term = self.kl_coef or self.settings.entropy.coef or self.has_critic
        is_counted = self.settings.kl.stop_at or self.needs_old
        return not (has_own_term or is_counted) and self.preset.loss in ("clip", "gspo", "gmpo", "cispo")

    def keeps(self, rewards: Tensor) -> bool:
        return bool(self.parts["filter"](rewards))

    def kl(self, logprobs: Tensor, reference: Tensor) -> Tensor:
        values: Tensor = self.parts["kl"](logprobs, reference)
        return values.clamp(-bound, bound) if (bound := self.settings.kl.clamp) else values

    def adapt_kl(self, measured: float, completions: int) -> None:
        if (target := self.settings.kl.target) and math.isfinite(measured):
            self.kl_coef = kl.adapted(self.kl_coef, measured, target, completions / self.settings.kl.horizon)

    def weights(self, lengths: list[int]) -> list[float]:
        weights: list[float] = self.parts["aggregation"](torch.tensor(lengths), self.max_new_tokens).tolist()
        return weights

    def shaped(self, rewards: Tensor, lengths: Tensor) -> Tensor:
        """A step's rewards [n], after the over-long penalty, normalisation and the clip."""
        settings, limit = self.settings, self.max_new_tokens
        penalty = advantages.overlong_penalty(lengths, limit, settings.overlong.buffer or max(1, limit // 5))
        rewards = rewards - self.preset.overlong_factor * penalty
        rewards = advantages.group_norm(rewards) if settings.reward.normalize else rewards
        return rewards.clamp(-bound, bound) if (bound := settings.reward.clip) else rewards

    def add_turn_advantages(self, rewards: Tensor, episodes: list[list[Tokens]]) -> None:
        """`add_advantages` for completions of several turns each, which count as if their tokens had come in one."""
        if self.is_webrl:
            for turns, outcome in zip(episodes, (rewards >= self.success).double().tolist(), strict=True):
                values = torch.stack([own["values"][0] for own in turns]).sigmoid()
                found = advantages.mixed(values, outcome, self.settings.webrl.lam)
                for own, value, advantage in zip(turns, values.tolist(), found.tolist(), strict=True):
                    constants = {"values": value, "advantages": advantage, "returns": outcome}
                    own |= {name: torch.full_like(own["sampled"], constant) for name, constant in constants.items()}
            return
        joined = [{name: torch.cat([own[name] for own in turns]) for name in turns[0]} for turns in episodes]
        self.add_advantages(rewards, joined)
        for turns, whole in zip(episodes, joined, strict=True):
            for name, column in whole.items():
                for own, part in zip(turns, column.split([len(own["sampled"]) for own in turns]), strict=True):
                    own[name] = part

    def add_advantages(self, rewards: Tensor, completions: list[Tokens]) -> None:
        """Give one group's completions their `advantages`, and under a critic their `returns`."""
        costs = [torch.zeros(len(own["sampled"]), dtype=torch.float64) for own in completions]
        if self.has_kl_in_reward:
            policy = "sampled" if self.trusts_sampler else "old"
            costs = [self.kl_coef * self.kl(own[policy], own["reference"]).double() for own in completions]
        if not self.preset.is_by_token:
            outcomes = self.parts["advantage"](rewards - torch.stack([cost.sum() for cost in costs]))
            for own, outcome in zip(completions, outcomes.tolist(), strict=True):
                own["advantages"] = torch.full_like(own["sampled"], outcome)
            return
        for own, outcome, cost in zip(completions, self.parts["advantage"](rewards), costs, strict=True):
            earned = -cost
            earned[-1] += outcome
            if self.has_critic:
                found = advantages.gae(earned, own["values"].double(), self.settings.gamma, self.settings.critic.lam)
                own["returns"] = (found + own["values"]).float()
            else:
                found = advantages.discounted_sums(earned, self.settings.gamma)
            own["advantages"] = found.float()

    def finish_batch(self, completions: list[Tokens]) -> None:
        """What depends on all the tokens that train in a step: whitening, and the high-entropy mask."""
        if self.preset.whiten:
            whitened = advantages.group_norm(torch.cat([own["advantages"] for own in completions])).float()
            for own, part in zip(
                completions, whitened.split([len(own["sampled"]) for own in completions]), strict=True
            ):
                own["advantages"] = part
        if (share := self.settings.entropy.top_share) < 1:
            entropy = torch.cat([own["entropy"] for own in completions])
            least = entropy.topk(max(1, round(share * len(entropy)))).values[-1]
            for own in completions:
                own["chosen"] = (own["entropy"] >= least).float()

    def token_losses(self, logprobs: Tensor, entropy: Tensor, known: Tokens, lengths: Tensor) -> tuple[Tensor, Tokens]:
        """The policy's loss on each token before aggregation, and what is measured on the way."""
        old, settings = known["old"], self.settings
        loss, clipped = self.parts["loss"](logprobs, old, known["advantages"], lengths, self.bounds)
        loss = (loss * known["chosen"] if settings.entropy.top_share < 1 else loss) - settings.entropy.coef * entropy
        divergence = self.kl(logprobs, known["reference"]) if self.kl_coef else torch.zeros_like(old)
        if not self.has_kl_in_reward:
            loss = loss + self.kl_coef * divergence
        stale = old - known["sampled"]
        loss = loss * losses.importance_weights(stale, lengths, self.importance_level, settings.importance.cap)
        measured = {"kl": divergence, "entropy": entropy, "clipped": clipped, "logprob_gap": stale.abs()}
        return loss, measured | {"update_kl": kl.k3(old, logprobs)}

    def value_losses(self, values: Tensor, known: Tokens, lengths: Tensor) -> Tensor:
        if self.is_webrl:
            return losses.outcome_loss(values, known["returns"], lengths)
        return losses.value_loss(values, known["values"], known["returns"], self.settings.critic.clip)


def _find(role: str, name: str) -> Part:
    if name in _BUILT_IN[role]:
        return _BUILT_IN[role][name]
    if not names_a_file(name):
        raise UserError(f"Unknown {role} '{name}'. {suggestion(name, _BUILT_IN[role])} Your own is file.py:function.")
    return _own(role, load_function(name, role))


def _own(role: str, function: Part) -> Part:
    """A user's function, checked: a result of another shape would broadcast into a wrong loss without a word."""
    count = len(_ARGUMENTS[role].split(","))
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        raise UserError(f"Your {role} function should take ({_ARGUMENTS[role]}): {error}.") from None

    def checked(first: Tensor, *others: Any) -> Any:
        result = function(first, *others[: count - 1])
        if role == "filter":
            if result is None or torch.as_tensor(result).numel() != 1:
                raise UserError(f"Your filter function should return one truth value, not {result!r:.80}.")
        elif not isinstance(result, Tensor) or result.shape != first.shape:
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise UserError(f"Your {role} function should return a tensor of shape {list(first.shape)}, not {found}.")
        elif first.requires_grad and not result.requires_grad:
            raise UserError(f"Your {role} function returned a tensor with no gradient, so it would teach nothing.")
        return (result, torch.zeros_like(first)) if role == "loss" else result

    return checked
