"""What training asks of an engine."""

from collections.abc import Callable

from lightrft.config.rollout import Sampling
from lightrft.errors import RunError
from lightrft.models.families.base import Family
from lightrft.models.policy import Policy
from lightrft.types import Completion, Group, Prompt

MEMORY_ADVICE = "The engine and the trainer share the GPU: change rollout.memory_share."
BAN = -100.0  # the least logit bias that the engines take


class Engine:
    """One that samples from the trainer's own weights needs only `sample`."""

    has_own_weights = False

    def sample(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> list[Group]:
        """A group for each prompt, drawn with that prompt's seed."""
        raise NotImplementedError

    def start(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> Callable[[], list[Group]]:
        """Begin to sample, and return what waits for the groups. Only a server goes on meanwhile."""
        groups = self.sample(prompts, seeds, sampling)
        return lambda: groups

    def sync(self) -> None:
        """Take the policy's weights, and forget all that was computed with the earlier ones."""

    def sleep(self) -> None:
        """Leave the device's memory to the trainer until the next call."""

    def close(self) -> None:
        """Stop all that the engine started."""


def text_of(completion: Completion, family: Family) -> str:
    """Text is for rewards, environments and people. The trainer scores the sampled ids."""
    ids = completion.token_ids if completion.truncated else completion.token_ids[:-1]
    text: str = family.tokenizer.decode(ids, skip_special_tokens=True)
    return text


def completion_from(token_ids: list[int], logprobs: list[float], family: Family, sampling: Sampling) -> Completion:
    """Another engine's sample, untouched. One that ended for any reason but ours would be trained on as if whole."""
    stops = [place + 1 for place, token in enumerate(token_ids) if token in family.stop_ids]
    if not len(token_ids) == len(logprobs) == (stops[0] if stops else sampling.max_new_tokens):
        raise RunError(
            f"The engine returned {len(token_ids)} tokens with {len(logprobs)} log-probs, which end neither at the "
            f"first stop token nor at max_new_tokens ({sampling.max_new_tokens}). Its context may be too short."
        )
    return Completion(token_ids, logprobs, truncated=not stops)


def require_same_prompt(prompt: Prompt, engines: list[int] | int) -> None:
    """`engines` is the prompt as the engine expanded it, or its length where the engine tells no more."""
    if engines not in (prompt.token_ids, len(prompt.token_ids)):
        raise RunError(
            f"The engine expanded row {prompt.id} to other tokens than the trainer did "
            f"({engines if isinstance(engines, int) else len(engines)} against {len(prompt.token_ids)}). "
            "A server must be started with the same model, model.processor and data.video."
        )


def takes_turns(policy: Policy) -> bool:
    """Whether an engine beside the trainer must give up its memory between rollouts."""
    return policy.device.type == "cuda"
