"""The keys and values of one wave: each prompt's once, and each sample's own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightrft.models.attention import MicroBatchLayout


class KVCache:
    """As a layout, it attends one new token for each row. Its shapes change only in `keep` and `reserve`."""

    def __init__(self, prompt_lengths: list[int], prompt_of_row: Tensor) -> None:
        device = prompt_of_row.device
        lengths = torch.tensor(prompt_lengths, device=device)
        self.padding = torch.arange(max(prompt_lengths), device=device) >= lengths[:, None]  # [prompts, longest]
        self.prompts: dict[int, Tensor] = {}  # by layer: [2, prompts, kv heads, longest, size], keys then values
        self.own: dict[int, Tensor] = {}  # by layer: [2, rows, kv heads, capacity, size]
        self.capacity = 0
        self.slot = torch.zeros(1, dtype=torch.long, device=device)  # where the next key goes
        self._seat(prompt_of_row)

    def _seat(self, prompt_of_row: Tensor) -> None:
        """Seat the rows, sorted by prompt, in a [prompts, width] grid, so that a group reads its prompt once."""
        self.prompt_of_row = prompt_of_row
        counts = prompt_of_row.bincount()
        rows = torch.arange(len(prompt_of_row), device=counts.device)
        self.column_of_row = rows - (counts.cumsum(0) - counts)[prompt_of_row]
        self.grid = rows.new_zeros(len(counts), int(counts.max()))  # an empty seat repeats row 0, and is never read
        self.grid[prompt_of_row, self.column_of_row] = rows

    def store_prompt(self, layer: int, prompt: int, keys_values: Tensor) -> None:
        """`keys_values`: [2, kv heads, prompt tokens, size]."""
        _, heads, length, size = keys_values.shape
        if layer not in self.prompts:
            prompts, longest = self.padding.shape
            self.prompts[layer] = keys_values.new_zeros(2, prompts, heads, longest, size)
            self.own[layer] = keys_values.new_zeros(2, len(self.prompt_of_row), heads, 0, size)
        self.prompts[layer][:, prompt, :, :length] = keys_values

    def reserve(self, capacity: int) -> None:
        for layer, own in self.own.items():
            self.own[layer] = F.pad(own, (0, 0, 0, capacity - self.capacity))
        self.capacity = capacity

    def keep(self, rows: Tensor) -> None:
        """Free every other row, and the prompts that are left with none."""
        prompts, prompt_of_row = self.prompt_of_row[rows].unique(return_inverse=True)
        for layer in self.own:
            self.own[layer] = self.own[layer][:, rows]
            if len(prompts) < len(self.padding):
                self.prompts[layer] = self.prompts[layer][:, prompts]
        self.padding = self.padding[prompts]
        self._seat(prompt_of_row)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (prompt_keys, prompt_values), own = self.prompts[layer], self.own[layer]
        own.index_copy_(3, self.slot, torch.cat([key, value]).transpose(1, 2).unsqueeze(3))
        # [rows, kv heads, queries of each kv head, size]: grouped heads read their keys without a copy.
        # Scores are float32, as in the trainer's attention: Qwen's reach hundreds, where bfloat16 steps by 1.
        queries = (query[0].float() * scale).transpose(0, 1).unflatten(1, (key.shape[1], -1))

        on_prompt = self._to_grid(queries) @ prompt_keys.float().mT
        on_prompt = on_prompt.masked_fill(self.padding[:, None, None], -torch.inf)
        unwritten = torch.arange(self.capacity, device=query.device) > self.slot
        on_own = (queries @ own[0].float().mT).masked_fill(unwritten, -torch.inf)
        weights = torch.cat([self._to_rows(on_prompt), on_own], -1).softmax(-1).to(query.dtype)
        of_prompt, of_own = weights.split([self.padding.shape[1], self.capacity], -1)
        mixed = self._to_rows(self._to_grid(of_prompt) @ prompt_values) + of_own @ own[1]
        return mixed.flatten(1, 2).transpose(0, 1)[None]

    def _to_grid(self, rows: Tensor) -> Tensor:
        """[rows, kv heads, n, last] -> [prompts, kv heads, width * n, last]"""
        return rows[self.grid].transpose(1, 2).flatten(2, 3)

    def _to_rows(self, grid: Tensor) -> Tensor:
        return grid.unflatten(2, (self.grid.shape[1], -1))[self.prompt_of_row, :, self.column_of_row]


class PrefillLayout(MicroBatchLayout):
    """A pack of prompts alone, whose keys and values are stored as they pass."""

    def __init__(self, cache: KVCache, prompts: list[int], lengths: list[int]) -> None:
        super().__init__([(length, []) for length in lengths], cache.slot.device)
        self.cache, self.prompts = cache, prompts

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        for prompt, keys_values in zip(self.prompts, torch.cat([key, value]).split(self.sizes, 2), strict=True):
            self.cache.store_prompt(layer, prompt, keys_values)
        return super().attend(layer, query, key, value, scale)
