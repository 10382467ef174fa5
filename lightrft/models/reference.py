"""The reference policy of the KL term, which costs only a copy of the weights that train."""

from torch import Tensor

from lightrft.models.checkpoints.names import DiskNames
from lightrft.models.checkpoints.shards import local
from lightrft.models.lora.layer import adapter_layers, without_adapter
from lightrft.models.network import Network
from lightrft.models.policy import Policy
from lightrft.models.prefill_cache import Prefill, PrefillCache
from lightrft.types import Group


class ReferenceModel(Policy):
    """A frozen copy of the policy. It has its own modules, copies the trainable weights and shares the frozen ones.

    Create it before any update, resume or sharding. Its weights have the policy's names, so it is sharded in the same
    way. `prefill_cache` keeps its pass over each prompt, with `model.reference_cache_gb`.
    """

    def __init__(self, policy: Policy, refreshes: bool = False, mapped: bool = False) -> None:
        settings = policy.family.settings
        loaded = policy.copy_model(policy.copy_trainable(mapped, requires_grad=False))
        if not refreshes and not settings.adapter:  # new adapters begin at zero, so it needs none
            for name, layer in adapter_layers(loaded.model).items():
                loaded.model.set_submodule(name, without_adapter(layer))
        Network.__init__(self, policy.family, loaded)  # a policy would load its model from the files
        self.suppress_tokens, self.begin_suppress_tokens = policy.suppress_tokens, policy.begin_suppress_tokens
        self.speech_ids, self.slots = policy.speech_ids, policy.slots
        cache_bytes = settings.reference_cache_gb * 2**30
        self.prefill_cache = PrefillCache(cache_bytes) if cache_bytes and not refreshes else None
        self.train(False)

    def _prefills(self, micro_batch: list[Group]) -> list[Prefill]:
        cache = self.prefill_cache
        return [cache.fetch(self, group.prompt) for group in micro_batch] if cache else []

    def refresh(self, policy: Policy) -> None:
        """Make the current policy the reference. It must have been created with `refreshes`."""
        for name, weight in policy.named_parameters():
            if weight.requires_grad:
                local(self.get_parameter(name)).copy_(local(weight))

    def stored_weights(self, policy: Policy) -> dict[str, Tensor]:
        """Return the weights that `refresh` changes, by their names on disk. They may be sharded."""
        names: dict[Tensor, str] = {weight: name for name, weight in policy.named_parameters()}
        return {stored: self.get_parameter(names[weight]) for stored, weight in DiskNames(policy).trained.items()}
