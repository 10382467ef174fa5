"""A frozen encoder's outputs, kept in host memory across steps and evaluations."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor

from lightrft.models.families.base import Item


class EncoderCache:
    """An LRU cache of encoder outputs. Its key is a hash of the encoder's input, so an entry cannot go stale."""

    def __init__(self, limit_bytes: float) -> None:
        self.limit_bytes = limit_bytes
        self.bytes = 0
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()

    def fetch(self, item: Item, encode: Callable[[Item], Tensor]) -> Tensor:
        """Return the item's cached features, or encode and cache them."""
        key = _digest(item)
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        features = encode(item).contiguous()
        if features.nbytes <= self.limit_bytes:
            self._entries[key] = features.to("cpu", copy=True)  # a view would keep all of its base alive
            self.bytes += features.nbytes
        while self.bytes > self.limit_bytes:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes
        return features


def _digest(item: Item) -> bytes:
    digest = hashlib.sha256(str(item.token_id).encode())
    for name, tensor in item.tensors.items():
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).contiguous().numpy().data)
    return digest.digest()
