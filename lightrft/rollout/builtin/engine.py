"""The built-in engine. It samples from the trainer's weights, in decode batches that fit a KV cache budget."""

import math
from collections import defaultdict, deque
from typing import Any

import torch

from lightrft.config.rollout import Sampling
from lightrft.errors import UserError
from lightrft.models.attention import head_size
from lightrft.models.out_of_memory import retrying
from lightrft.models.policy import Policy
from lightrft.rollout.builtin.decode_batch import DecodeBatch, Request
from lightrft.rollout.builtin.decode_linear import decode_linear_layers
from lightrft.rollout.builtin.sampler import sample_seeds
from lightrft.rollout.engine import Engine
from lightrft.types import Completion, Group, Prompt

_CPU_BUDGET_GB = 4.0
MAX_DECODE_ROWS = 512  # bounds a step's logits, which the budget does not count


def kv_bytes_per_token(text_config: Any, dtype: torch.dtype) -> int:
    """Return the bytes that one token takes in the KV cache."""
    size = head_size(text_config)
    return int(2 * text_config.num_hidden_layers * text_config.num_key_value_heads * size * dtype.itemsize)


def plan_decode_batches(requests: list[Request], new_tokens: int, budget: int) -> list[list[Request]]:
    """Fill decode batches to `budget` tokens: each prompt padded to the longest, and `new_tokens` for each sample.

    A group is split, and its prompt run again, only if it would not fit in a decode batch alone.
    """
    decode_batches: list[list[Request]] = []
    for request in sorted(requests, key=lambda request: len(request.prompt.token_ids), reverse=True):
        max_samples = min((budget - len(request.prompt.token_ids)) // new_tokens, MAX_DECODE_ROWS)
        for start in range(0, len(request.seeds), max_samples):
            piece = Request(request.prompt, request.seeds[start : start + max_samples])
            if decode_batches and start == 0 and _fits([*decode_batches[-1], piece], new_tokens, budget):
                decode_batches[-1].append(piece)
            else:
                decode_batches.append([piece])
    return decode_batches


def _fits(decode_batch: list[Request], new_tokens: int, budget: int) -> bool:
    rows = sum(len(request.seeds) for request in decode_batch)
    return rows <= MAX_DECODE_ROWS and _cached_tokens(decode_batch, new_tokens) <= budget


def _cached_tokens(decode_batch: list[Request], new_tokens: int) -> int:
    rows = sum(len(request.seeds) for request in decode_batch)
    return len(decode_batch) * len(decode_batch[0].prompt.token_ids) + rows * new_tokens


class BuiltinEngine(Engine):
    """Samples from the policy itself. After an OOM it retries in smaller decode batches, which draw the same tokens."""

    def __init__(self, policy: Policy, kv_cache_gb: float | None, prefill_tokens: int) -> None:
        self.policy, self.kv_cache_gb, self.prefill_tokens = policy, kv_cache_gb, prefill_tokens
        self.max_batch_tokens = math.inf  # of a decode batch, since the last time that memory ran out

    @torch.no_grad()
    def sample(self, prompts: list[Prompt], seeds: list[int], sampling: Sampling) -> list[Group]:
        """Generate a group for each prompt, with one prefill for each distinct prompt."""
        per_token = kv_bytes_per_token(self.policy.family.text_config, self.policy.dtype)
        budget = int(self._budget_bytes() // per_token)
        longest = max(len(prompt.token_ids) for prompt in prompts) + sampling.max_new_tokens
        if longest > budget:
            raise UserError(
                f"One sample of {longest} tokens needs {longest * per_token / 2**30:.3g} GiB for its keys and values. "
                "Raise rollout.kv_cache_gb, or lower max_new_tokens."
            )
        # A prompt that comes several times, as an agent's state does, is still computed once.
        requests = {prompt: Request(prompt, []) for prompt in prompts}
        for prompt, seed in zip(prompts, seeds, strict=True):
            requests[prompt].seeds += sample_seeds(seed, sampling.samples)

        def decode_batches() -> list[list[Request]]:
            tokens = int(max(longest, min(budget, self.max_batch_tokens)))
            return plan_decode_batches(list(requests.values()), sampling.max_new_tokens, tokens)

        def shrink() -> str | None:
            largest = max(_cached_tokens(decode_batch, sampling.max_new_tokens) for decode_batch in decode_batches())
            if largest <= longest:
                return None
            self.max_batch_tokens, self.prefill_tokens = max(longest, largest // 2), max(1, self.prefill_tokens // 2)
            return f"rollout.kv_cache_gb={self.max_batch_tokens * per_token / 2**30:.3g}"

        drawn = retrying(lambda: self._decode(decode_batches(), sampling), shrink)
        return [Group(prompt, [drawn[prompt].popleft() for _ in range(sampling.samples)]) for prompt in prompts]

    def _decode(self, decode_batches: list[list[Request]], sampling: Sampling) -> dict[Prompt, deque[Completion]]:
        drawn: dict[Prompt, deque[Completion]] = defaultdict(deque)
        for decode_batch in decode_batches:
            with decode_linear_layers(self.policy):
                completions = iter(DecodeBatch(self.policy, decode_batch, sampling).run(self.prefill_tokens))
            for request in decode_batch:
                drawn[request.prompt] += [next(completions) for _ in request.seeds]
        return drawn

    def _budget_bytes(self) -> float:
        """The commands take `kv_cache_gb` from their memory plan. The defaults are for an engine made without one."""
        device = self.policy.device
        if self.kv_cache_gb or device.type == "cpu":
            return (self.kv_cache_gb or _CPU_BUDGET_GB) * 2**30
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + reusable) / 2
