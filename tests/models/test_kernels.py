"""The faster layers, each against the one of torch, PEFT or transformers that it replaces."""

import importlib
from copy import deepcopy

import peft
import pytest
import torch
from helpers import make_policy
from torch import nn

from lightrft.models import converters, logprobs, runtime
from lightrft.models.kernels import linear
from lightrft.models.lora.layer import LoraLinear, replace_plain_lora
from lightrft.models.modules import replace_modules


def assert_same_both_ways(fast, plain, inputs, **tolerance):
    results = []
    for module in (fast, plain):
        given = inputs.clone().requires_grad_()
        output = module(given)
        output.backward(torch.linspace(-1, 1, output.numel()).view_as(output).to(output.dtype))
        results.append([output, given.grad, *(weight.grad for weight in module.parameters())])
    torch.testing.assert_close(*results, **tolerance)


def pretend_cpu(monkeypatch, description):
    monkeypatch.setattr(runtime, "_cpu_description", lambda: frozenset(description.split()))
    monkeypatch.setattr(linear, "ONEDNN_WEIGHTS", 1)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (5,), (70,), (2, 35)])
@pytest.mark.parametrize("flags", ["avx2", "avx512f"])
@pytest.mark.parametrize("bias", [False, True])
def test_onednn_layers_equal_torchs(monkeypatch, rows, flags, bias):
    pretend_cpu(monkeypatch, flags)
    monkeypatch.setattr(linear, "_BLOCK_WEIGHTS", 7 * 24)
    plain = nn.Linear(24, 30, bias)
    fast = linear.FastLinear(deepcopy(plain), "onednn")
    assert_same_both_ways(fast, plain, torch.randn(*rows, 24))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("kernel", ["torch", "onednn", "upcast"])
def test_a_slice_of_a_slice_of_a_layer_equals_those_outputs_of_the_layer(kernel, bias):
    plain = nn.Linear(24, 30, bias)
    fast = linear.FastLinear(deepcopy(plain), kernel)
    plain.register_forward_hook(lambda layer, inputs, output: output[..., 7:14])
    sliced = linear.LinearSlice(linear.LinearSlice(fast, slice(5, 20)), slice(2, 9))
    assert_same_both_ways(sliced, plain, torch.randn(2, 35, 24))


@pytest.mark.parametrize("rows", [(1,), (2, 35)])
@pytest.mark.parametrize("variant", ["plain", "onednn", "upcast", "dora"])
def test_fused_adapters_equal_pefts(monkeypatch, variant, rows):
    pretend_cpu(monkeypatch, "avx512f")
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules=["0"], init_lora_weights=False, use_dora=variant == "dora"
    )
    plain = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(24, 30)))
    fast = deepcopy(plain)
    replace_plain_lora(fast, set())
    if variant in ("onednn", "upcast"):
        replace_modules(fast, lambda layer: linear.FastLinear(layer, variant) if type(layer) is nn.Linear else None)
    assert isinstance(fast[0], LoraLinear) == (variant != "dora")
    assert_same_both_ways(fast, plain, torch.randn(*rows, 24), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen3", "qwen3_vl", "gemma"]
)
def test_fused_norms_equal_those_of_transformers(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    plain = next(value for name, value in vars(module).items() if name.endswith("RMSNorm"))(24, eps=0.1)
    nn.init.normal_(plain.weight)
    fast, inputs = deepcopy(plain), torch.randn(2, 5, 24)
    model = nn.Sequential(fast)
    converters.fuse_norms(None, model, None)
    fast = model[0]
    assert isinstance(fast, converters.FusedRMSNorm) == (family != "gemma")
    assert_same_both_ways(fast, plain, inputs)
    assert torch.equal(fast.bfloat16()(inputs.bfloat16()), plain.bfloat16()(inputs.bfloat16()))


@pytest.mark.parametrize(("vendor", "kernel"), [("AuthenticAMD", "onednn"), ("GenuineIntel", "torch")])
def test_the_cpus_vendor_chooses_the_kernel(text_model, monkeypatch, vendor, kernel):
    pretend_cpu(monkeypatch, vendor)
    policy = make_policy(text_model, lora={"rank": 2})
    assert policy.head.kernel == kernel
    assert any(isinstance(module, LoraLinear) for module in policy.modules())
    with torch.inference_mode():
        for rows in (1, 3, 8, 70):  # each takes another product
            hidden = torch.randn(1, rows, policy.head.in_features)
            torch.testing.assert_close(policy.head(hidden), hidden @ policy.head.weight.T)


@pytest.mark.parametrize(
    ("flags", "dtype", "notes"), [("avx512_bf16", "auto", 1), ("avx512_bf16", "float32", 0), ("avx512f", "auto", 0)]
)
def test_a_cpu_with_bfloat16_units_says_so_once(text_model, monkeypatch, capsys, flags, dtype, notes):
    pretend_cpu(monkeypatch, flags)
    runtime._warn_once.cache_clear()
    for _ in range(2):
        make_policy(text_model, dtype=dtype)
    assert capsys.readouterr().err.count("model.dtype=bfloat16") == notes


@pytest.mark.parametrize("rows", [list(range(12)), [0, 0, *range(1, 11)], [0] * 6 + [1] * 6])
def test_a_frozen_heads_logits_are_computed_once_or_shared(monkeypatch, rows):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 6 * 30)
    head, computed = nn.Linear(24, 30).requires_grad_(False), []
    hidden, rows, tokens = torch.randn(12, 24, requires_grad=True), torch.tensor(rows), torch.arange(12)
    weights = torch.linspace(-1, 2, 12)
    expected = (head(hidden)[rows, :-1] / 0.7).log_softmax(-1)[range(12), tokens]
    head.register_forward_hook(lambda _, __, logits: computed.append(len(logits)))
    actual = logprobs.score_tokens(head, hidden, rows, tokens, 0.7, torch.tensor([29]), 30).logprobs
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values @ weights, hidden) for values in (actual, expected)))
    assert sum(computed) == min(12, 2 * len(rows.unique()))
