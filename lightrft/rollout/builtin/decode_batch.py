"""Samples that are decoded together: one prefill for each prompt, then a token at a time for those still going."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightrft.config.rollout import Sampling
from lightrft.models.micro_batches import make_micro_batches
from lightrft.models.policy import Policy
from lightrft.rollout.builtin.kv_cache import KVCache, PrefillLayout
from lightrft.rollout.builtin.sampler import draw
from lightrft.types import Completion, Group, Prompt

_FIRST_CAPACITY = 16


@dataclass
class Request:
    prompt: Prompt
    seeds: list[int]  # one for each sample


def bucket(count: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16, ... that holds `count`, so that a wave meets few shapes."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class DecodeBatch:
    def __init__(self, policy: Policy, requests: list[Request], sampling: Sampling) -> None:
        self.policy, self.requests, self.sampling = policy, requests, sampling
        device = policy.device
        counts = torch.tensor([len(request.seeds) for request in requests], device=device)
        prompt_of_row = torch.repeat_interleave(counts)
        self.cache = KVCache([len(request.prompt.token_ids) for request in requests], prompt_of_row)
        self.stops = torch.tensor(policy.family.stop_ids, device=device)
        starts = [policy.family.positions(policy.model, request.prompt).max() + 1 for request in requests]

        # For each row that is still decoded:
        self.samples = torch.arange(len(prompt_of_row), device=device)
        self.seeds = torch.tensor([seed for request in requests for seed in request.seeds], device=device)
        self.starts = torch.stack(starts).to(device)[prompt_of_row]  # the position of its first token
        self.last = torch.zeros_like(self.samples)
        self.going = torch.ones_like(self.samples, dtype=torch.bool)
        # For each sample of the wave:
        self.tokens = self.samples.new_zeros(len(self.samples), sampling.max_new_tokens)
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float32)

    def run(self, prefill_tokens: int) -> list[Completion]:
        self._draw(self._prefill(prefill_tokens)[self.cache.prompt_of_row], is_first=True)
        for drawn in range(1, self.sampling.max_new_tokens):
            going = int(self.going.sum())
            if not going:
                break
            if bucket(going) < len(self.going):
                self._retire(bucket(going))
            if drawn > self.cache.capacity:
                self.cache.reserve(min(bucket(max(drawn, _FIRST_CAPACITY)), self.sampling.max_new_tokens - 1))
            self.step()
        stops = set(self.policy.family.stop_ids)
        return [
            _until_stop(*sample, stops) for sample in zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True)
        ]

    def step(self) -> None:
        """One token for each row. It works in place, on fixed shapes and without the host, as a CUDA graph needs."""
        embeds = self.policy.model.get_input_embeddings()(self.last)
        hidden = self.policy.decode(embeds, self.starts + self.cache.slot, self.cache)
        self.cache.slot += 1
        self._draw(self.policy.head(hidden))

    def _prefill(self, budget: int) -> Tensor:
        """Fill the cache, and return each prompt's logits [prompts, vocabulary] for its first token."""
        prompts = [request.prompt for request in self.requests]
        last: dict[int, Tensor] = {}
        for micro_batch in make_micro_batches([Group(prompt, []) for prompt in prompts], budget):
            numbers = [prompts.index(group.prompt) for group in micro_batch]
            lengths = [len(group.prompt.token_ids) for group in micro_batch]
            hidden = self.policy.hidden_states(micro_batch, PrefillLayout(self.cache, numbers, lengths))
            last.update(zip(numbers, hidden[torch.tensor(lengths).cumsum(0) - 1], strict=True))
        logits: Tensor = self.policy.head(torch.stack([last[number] for number in range(len(prompts))]))
        return logits

    def _draw(self, logits: Tensor, is_first: bool = False) -> None:
        place = self.cache.slot
        tokens, logprobs = draw(logits, self.seeds, place, self.sampling, self.policy.banned, is_first)
        self.tokens[self.samples, place] = tokens
        self.logprobs[self.samples, place] = logprobs
        self.last.copy_(tokens)
        self.going &= (tokens[:, None] != self.stops).all(1)

    def _retire(self, rows: int) -> None:
        """Keep the rows that are going, and as many finished ones as fill their bucket."""
        kept = self.going.int().argsort(descending=True, stable=True)[:rows].sort().values
        self.cache.keep(kept)
        self.samples, self.seeds, self.starts = self.samples[kept], self.seeds[kept], self.starts[kept]
        self.last, self.going = self.last[kept], self.going[kept]


def _until_stop(tokens: list[int], logprobs: list[float], stops: set[int]) -> Completion:
    end = next((place + 1 for place, token in enumerate(tokens) if token in stops), None)
    return Completion(tokens[:end], logprobs[:end], truncated=end is None)
