"""Checks that stop a run whose numbers have gone wrong, after a warning."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lightrft import ranks
from lightrft.console import warn
from lightrft.errors import RunError
from lightrft.models.families.base import Family
from lightrft.training.rollouts import Batch, Rollouts
from lightrft.types import Media, Prompt

_PATIENCE = 3
# Honest mean gaps are about 1e-6 in float32, and 0.03 in bfloat16 on a 7B model.
GAP_BOUNDS = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_ADVICE = (
    "The sampler is not drawing from the policy that is being trained. {cause} "
    "If the gap is expected, raise rollout.max_logprob_gap."
)
_OWN_CAUSES = (
    "Likely causes: randomness left in the model's forward pass, a model that cannot share prompts (try "
    "model.share_prompts=false), weights that have diverged (lower train.lr), or rounding at a low temperature "
    "(try model.dtype=float32)."
)


class Guard:
    """Warns of a fault, and stops the run when it comes several times in a row."""

    def __init__(self) -> None:
        self.streak = 0

    def observe(self, fault: str | None, advice: Callable[[], str]) -> None:
        self.streak = self.streak + 1 if fault else 0
        if self.streak >= _PATIENCE:
            raise RunError(f"{fault}, {_PATIENCE} times in a row. {advice()}")
        if fault:
            warn(f"{fault}.")


class GapGuard(Guard):
    """Watches the gap wherever sampler and trainer should agree, which is not on a batch that is stale by request."""

    def __init__(self, rollouts: Rollouts) -> None:
        super().__init__()
        self.rollouts, self.has_agreed = rollouts, False
        self.bound = rollouts.config.rollout.max_logprob_gap or GAP_BOUNDS[rollouts.policy.dtype]

    def check(self, gap: float | None, batch: Batch, trained: int) -> None:
        if (fresh := batch.probe_gap if batch.staleness else gap) is None:
            return
        self.has_agreed |= fresh <= self.bound
        fault = None if fresh <= self.bound else f"logprob_gap is {fresh:.3g}, over its bound of {self.bound:g}"
        self.observe(fault, lambda: _ADVICE.format(cause=self._cause(batch, trained)))

    def _cause(self, batch: Batch, trained: int) -> str:
        if not self.rollouts.engine.has_own_weights:
            return _OWN_CAUSES
        on_every_rank = self.rollouts.config.rollout.prompts // ranks.count()
        novel = (_never_seen(group.prompt, self.rollouts.policy.family) for group in batch.groups[:on_every_rank])
        if all(self.rollouts.probe(prompt, trained) <= self.bound for prompt in novel):
            return "The engine agrees on prompts that it has never seen, so a cache of its outlived the weight sync."
        if self.has_agreed:
            return "The engine agreed at first, and now differs on new prompts too: the weight sync is not reaching it."
        return (
            "The engine has never agreed. Likely causes: it runs another model or dtype, rollout.engine_args changes "
            "its arithmetic, or it passes over the weights that it is sent."
        )


def _never_seen(prompt: Prompt, family: Family) -> Prompt:
    """As long as `prompt`, but with another first token and its media reversed, so that no cache knows it."""
    media = [_reversed(item) for item in prompt.media]
    text = "7" + family.tokenizer.decode(family.tokenize(prompt.text)[1:], clean_up_tokenization_spaces=False)
    token_ids, inputs = family.expand(text, media)
    return replace(prompt, text=text, token_ids=token_ids, media=media, inputs=inputs, features=None)


def _reversed(item: Media) -> Media:
    return replace(item, data=item.data[::-1].copy(), sound=item.sound and _reversed(item.sound))
