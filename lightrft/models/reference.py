"""The reference of the KL term: the policy as it began, at the cost of only the weights that train."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightrft.models.policy import Policy
from lightrft.models.shards import local
from lightrft.models.trainable import adapter_layers


class Reference:
    """Take it before any update or resume. Under sharding each rank holds its own part."""

    def __init__(self, policy: Policy, refreshes: bool = False) -> None:
        # New adapters begin at zero, so a reference that never moves switches them off instead of copying them.
        copies_adapters = refreshes or bool(policy.family.settings.adapter)
        self.adapters = [] if copies_adapters else list(adapter_layers(policy.model).values())
        self.snapshot = {
            weight: local(weight).clone()
            for name, weight in policy.named_parameters()
            if weight.requires_grad and (copies_adapters or ".lora_" not in name)
        }

    def refresh(self) -> None:
        for weight, kept in self.snapshot.items():
            kept.copy_(local(weight))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within the block the policy is the reference, without gradients."""
        self._swap(adapters=False)
        try:
            with torch.no_grad():
                yield
        finally:
            self._swap(adapters=True)

    def _swap(self, adapters: bool) -> None:
        for weight, other in self.snapshot.items():
            self.snapshot[weight] = local(weight).clone()
            local(weight).copy_(other)  # in place: FSDP2 and ZeRO keep views of this memory
        for layer in self.adapters:
            layer._disable_adapters = not adapters  # `enable_adapters` would freeze them too, which sharding records
