import pytest
from rig import KEY

from lightrft.rollout import weights
from lightrft.utils.http import KEY_VARIABLE


@pytest.fixture(autouse=True)
def server_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


@pytest.fixture
def merged_layers(monkeypatch):
    """Collects the LoRA layers that reach an engine merged into their weights, and not as an adapter."""
    layers, merged = set(), weights.merged

    def recording(weight, layer, dtype):
        layers.update([layer] if layer else [])
        return merged(weight, layer, dtype)

    monkeypatch.setattr(weights, "merged", recording)
    return layers
