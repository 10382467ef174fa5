"""A decode batch: one prefill for each prompt, then one token at a time for the samples that have not stopped."""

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
    """A prompt, and the samples to draw from it."""

    prompt: Prompt
    seeds: list[int]  # one for each sample


def bucket(count: int) -> int:
    """Round `count` up to one of 1, 2, 3, 4, 6, 8, 12, 16, ..., so that the KV cache is seldom copied."""
    power = 1 << (count - 1).bit_length()
    return power * 3 // 4 if count <= power * 3 // 4 else power


class DecodeBatch:
    """The state of samples that are decoded together: their KV cache, seeds, tokens and log-probs."""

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
        self.last_tokens = torch.zeros_like(self.samples)
        self.running = torch.ones_like(self.samples, dtype=torch.bool)
        # For each sample of the decode batch:
        self.tokens = self.samples.new_zeros(len(self.samples), sampling.max_new_tokens)
        self.logprobs = torch.zeros_like(self.tokens, dtype=torch.float32)

    def run(self, prefill_tokens: int) -> list[Completion]:
        """Generate until every sample stops or reaches `max_new_tokens`. Returns them in the requests' order."""
        self._draw(self._prefill(prefill_tokens)[self.cache.prompt_of_row], is_first=True)
        for generated in range(1, self.sampling.max_new_tokens):
            running = int(self.running.sum())
            if not running:
                break
            if bucket(running) < len(self.running):
                self._retire(bucket(running))
            if generated > self.cache.capacity:
                self.cache.reserve(min(bucket(max(generated, _FIRST_CAPACITY)), self.sampling.max_new_tokens - 1))
            self.step()
        stops = set(self.policy.family.stop_ids)
        return [
            _until_stop(*sample, stops) for sample in zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True)
        ]

    def step(self) -> None:
        """Decode one token for each row."""
        embeds = self.policy.model.get_input_embeddings()(self.last_tokens)
        hidden = self.policy.decode(embeds, self.starts + self.cache.slot, self.cache)
        self.cache.slot += 1
        self._draw(self.policy.head(hidden))

    def _prefill(self, budget: int) -> Tensor:
        """Fill the cache, and return each prompt's logits [prompts, vocabulary] for its first token."""
        prompts = [request.prompt for request in self.requests]
        last_hidden: dict[int, Tensor] = {}
        for micro_batch in make_micro_batches([Group(prompt, []) for prompt in prompts], budget):
            indices = [prompts.index(group.prompt) for group in micro_batch]
            lengths = [len(group.prompt.token_ids) for group in micro_batch]
            hidden = self.policy.hidden_states(micro_batch, PrefillLayout(self.cache, indices, lengths))
            last_hidden.update(zip(indices, hidden[torch.tensor(lengths).cumsum(0) - 1], strict=True))
        logits: Tensor = self.policy.head(torch.stack([last_hidden[index] for index in range(len(prompts))]))
        return logits

    def _draw(self, logits: Tensor, is_first: bool = False) -> None:
        position = self.cache.slot
        tokens, logprobs = draw(logits, self.seeds, position, self.sampling, self.policy.banned, is_first)
        self.tokens[self.samples, position] = tokens
        self.logprobs[self.samples, position] = logprobs
        self.last_tokens.copy_(tokens)
        self.running &= (tokens[:, None] != self.stops).all(1)

    def _retire(self, rows: int) -> None:
        """Drop finished rows, except for as many as fill the running rows' bucket."""
        kept = self.running.int().argsort(descending=True, stable=True)[:rows].sort().values
        self.cache.keep(kept)
        self.samples, self.seeds, self.starts = self.samples[kept], self.seeds[kept], self.starts[kept]
        self.last_tokens, self.running = self.last_tokens[kept], self.running[kept]


def _until_stop(tokens: list[int], logprobs: list[float], stops: set[int]) -> Completion:
    end = next((index + 1 for index, token in enumerate(tokens) if token in stops), None)
    return Completion(tokens[:end], logprobs[:end], truncated=end is None)
