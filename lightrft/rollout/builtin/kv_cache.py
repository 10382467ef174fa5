"""The KV cache of one decode batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightrft.models.attention import MicroBatchLayout


class KVCache:
    """Keys and values: each prompt's once, and each sample's completion. It is the `Layout` of a decode step."""

    def __init__(self, prompt_lengths: list[int], prompt_of_row: Tensor) -> None:
        device = prompt_of_row.device
        lengths = torch.tensor(prompt_lengths, device=device)
        self.padding = torch.arange(max(prompt_lengths), device=device) >= lengths[:, None]  # [prompts, longest]
        self.prompts: dict[int, Tensor] = {}  # by layer: [2, prompts, kv heads, longest, size], keys then values
        self.completions: dict[int, Tensor] = {}  # by layer: [2, rows, kv heads, capacity, size]
        self.capacity = 0
        self.slot = torch.zeros(1, dtype=torch.long, device=device)  # where the next key goes
        self._arrange_rows(prompt_of_row)

    def _arrange_rows(self, prompt_of_row: Tensor) -> None:
        """Put the rows, sorted by prompt, in a [prompts, width] grid, so that a group reads its prompt once."""
        self.prompt_of_row = prompt_of_row
        counts = prompt_of_row.bincount()
        rows = torch.arange(len(prompt_of_row), device=counts.device)
        self.column_of_row = rows - (counts.cumsum(0) - counts)[prompt_of_row]
        self.grid = rows.new_zeros(len(counts), int(counts.max()))  # an empty cell repeats row 0, and is never read
        self.grid[prompt_of_row, self.column_of_row] = rows

    def store_prompt(self, layer: int, prompt: int, keys_values: Tensor) -> None:
        """Store one layer's `keys_values` [2, kv heads, prompt tokens, size] of one prompt."""
        _, heads, length, size = keys_values.shape
        if layer not in self.prompts:
            prompts, longest = self.padding.shape
            self.prompts[layer] = keys_values.new_zeros(2, prompts, heads, longest, size)
            self.completions[layer] = keys_values.new_zeros(2, len(self.prompt_of_row), heads, 0, size)
        self.prompts[layer][:, prompt, :, :length] = keys_values

    def reserve(self, capacity: int) -> None:
        """Grow each row's room to `capacity` completion tokens."""
        for layer, keys_values in self.completions.items():
            self.completions[layer] = F.pad(keys_values, (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows, and the prompts that they need."""
        prompts, prompt_of_row = self.prompt_of_row[rows].unique(return_inverse=True)
        for layer in self.completions:
            self.completions[layer] = self.completions[layer][:, rows]
            if len(prompts) < len(self.padding):
                self.prompts[layer] = self.prompts[layer][:, prompts]
        self.padding = self.padding[prompts]
        self._arrange_rows(prompt_of_row)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store each row's new key and value, and attend its query to its prompt and its completion so far."""
        (prompt_keys, prompt_values), completions = self.prompts[layer], self.completions[layer]
        completions.index_copy_(3, self.slot, torch.cat([key, value]).transpose(1, 2).unsqueeze(3))
        # [rows, kv heads, queries of each kv head, size]: grouped heads read their keys without a copy.
        # Scores are float32, as in the trainer's attention: Qwen's reach hundreds, where bfloat16 steps by 1.
        queries = (query[0].float() * scale).transpose(0, 1).unflatten(1, (key.shape[1], -1))

        prompt_scores = self._to_grid(queries) @ prompt_keys.float().mT
        prompt_scores = prompt_scores.masked_fill(self.padding[:, None, None], -torch.inf)
        unwritten = torch.arange(self.capacity, device=query.device) > self.slot
        completion_scores = (queries @ completions[0].float().mT).masked_fill(unwritten, -torch.inf)
        weights = torch.cat([self._to_rows(prompt_scores), completion_scores], -1).softmax(-1).to(query.dtype)
        prompt_weights, completion_weights = weights.split([self.padding.shape[1], self.capacity], -1)
        output = self._to_rows(self._to_grid(prompt_weights) @ prompt_values) + completion_weights @ completions[1]
        return output.flatten(1, 2).transpose(0, 1)[None]

    def _to_grid(self, rows: Tensor) -> Tensor:
        """[rows, kv heads, n, last] -> [prompts, kv heads, width * n, last]"""
        return rows[self.grid].transpose(1, 2).flatten(2, 3)

    def _to_rows(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self.grid.shape[1], -1))[self.prompt_of_row, :, self.column_of_row]


class PrefillLayout(MicroBatchLayout):
    """The layout of a micro-batch of prompts alone, which fills the KV cache."""

    def __init__(self, cache: KVCache, prompts: list[int], lengths: list[int]) -> None:
        super().__init__([(length, []) for length in lengths], cache.slot.device)
        self.cache, self.prompts = cache, prompts

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Store each prompt's keys and values, and attend causally within it."""
        for prompt, keys_values in zip(self.prompts, torch.cat([key, value]).split(self.sizes, 2), strict=True):
            self.cache.store_prompt(layer, prompt, keys_values)
        return super().attend(layer, query, key, value, scale)
