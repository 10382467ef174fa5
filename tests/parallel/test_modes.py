"""Two real ranks in each mode, against one process."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import stand_ins
import tiny
import tiny_newer
import tiny_speech
import torch
from helpers import ROOT, TORCHRUN, audio_rows, read_log, read_weights, small_config, varied
from safetensors.torch import load_file
from two_ranks import CASES, CONVERTING, EIGHT_BIT, MODES, RESUMED, cases_of, copy_first_step, run

import lightrft
from lightrft import UserError
from lightrft.models.checkpoints.rounding import round_unbiased
from lightrft.training.batches import balance_tokens


@pytest.fixture(scope="module")
def models(audio_model, tmp_path_factory):
    writers = {"omni": stand_ins.write_omni, "whisper": lambda folder: tiny.write_whisper(folder, timestamps=True)}
    writers["gemma4"], writers["speech"] = tiny_newer.write_gemma4, tiny_speech.write_composed
    writers["qwen3_5"] = lambda folder: tiny_newer.write_qwen3_5(
        folder, stand_ins.write_qwen3_vl(tmp_path_factory.mktemp("vl"))
    )
    writers["experts"] = lambda folder: tiny.write_text_model(folder, "qwen3_moe", head_dim=8, **tiny_newer.EXPERTS)
    writers["gpt2"] = lambda folder: tiny.write_text_model(folder, "gpt2")
    return {"audio": str(audio_model)} | {name: str(writers[name](tmp_path_factory.mktemp(name))) for name in writers}


@pytest.fixture(scope="module")
def runs(request, models, tmp_path_factory):
    """One process's runs, and two ranks' in the modes of the tests that are selected."""
    folder = tmp_path_factory.mktemp("ranks")
    selected = {item.callspec.params.get("mode") for item in request.session.items if hasattr(item, "callspec")}
    for case in CASES:
        run(models, folder / "single" / case, case)
    run(models, folder / "single" / "8-bit", "sft", EIGHT_BIT)
    copy_first_step(folder / "single" / "8-bit", folder / "single" / "converted")
    run(models, folder / "single" / "converted", "sft")
    command = [sys.executable, *TORCHRUN, "--nproc-per-node", "2", ROOT / "tests/parallel/two_ranks.py"]
    paths = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command += [folder, json.dumps(models), *(mode for mode in MODES if mode in selected)]
    done = subprocess.run(command, env=paths, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[-6000:]
    return folder


def gradient(folder, step):
    """By default Adam's first moment is a tenth of the first gradient, and then its running mean."""
    moments = load_file(folder / "checkpoints" / f"step-{step:06d}" / "optimizer.safetensors")
    return {name: 10 * value for name, value in moments.items() if name.endswith("/exp_avg")}


def flat_gradient(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(gradient(folder, 1).items())])


def samples(folder):
    groups = read_log(folder, "samples")
    return [(group["id"], [completion["token_ids"] for completion in group["completions"]]) for group in groups]


def assert_same_run(ours, single):
    if (single / "samples.jsonl").exists():
        assert samples(ours) == samples(single)
    first_step = next(line for line in read_log(single) if line["step"] == 1)
    for step, tolerance in ((1, 1e-5), (2, 1e-4)):  # the second has Adam's rounding in it
        if step == 1 and first_step["skipped_updates"]:  # a run that has only failed is not saved
            assert not (ours / "checkpoints/step-000001").exists()
        elif expected := gradient(single, step):
            torch.testing.assert_close(gradient(ours, step), expected, atol=tolerance, rtol=tolerance)
    for line, expected in zip(read_log(ours), read_log(single), strict=True):
        numbers = {name: value for name, value in expected.items() if "second" not in name and value is not None}
        assert {name: line[name] for name in numbers} == pytest.approx(numbers, abs=1e-4, rel=1e-3)
        assert all(line[name] is None for name, value in expected.items() if value is None)
    torch.testing.assert_close(read_weights(ours / "model"), read_weights(single / "model"), atol=5e-4, rtol=0)


@pytest.mark.parametrize(("mode", "case"), [(m, case) for m in MODES for case in cases_of(m) if case != "bfloat16"])
def test_two_ranks_train_the_run_of_one(runs, mode, case):
    ours, single = runs / mode / case, runs / "single" / case
    assert_same_run(ours, single)
    assert max(tensor.abs().max() for tensor in gradient(single, 2).values()) > 0.01
    if (single / "eval.jsonl").exists():
        assert read_log(ours, "eval") == read_log(single, "eval")
    # The export was gathered from the shards, and the checkpoint from the optimiser.
    exported, masters = read_weights(ours / "model"), load_file(ours / "checkpoints/step-000002/weights.safetensors")
    assert all(torch.equal(exported[name], masters[name]) for name in exported.keys() & masters.keys())


@pytest.mark.parametrize("mode", [mode for mode in MODES if "bfloat16" in cases_of(mode)])
def test_bfloat16_keeps_float32_masters(runs, mode):
    ours, single = (runs / name / "bfloat16" for name in (mode, "single"))
    actual, expected = flat_gradient(ours), flat_gradient(single)
    assert (actual - expected).norm() < 0.05 * expected.norm()
    masters = load_file(ours / "checkpoints/step-000002/weights.safetensors")
    # The reference has just been refreshed, so it holds the very weights that the policy computes with.
    policy = load_file(ours / "checkpoints/step-000002/reference.safetensors")
    assert any((weight != masters[name].bfloat16()).any() for name, weight in policy.items())
    assert all(torch.equal(weight, round_unbiased(masters[name], torch.bfloat16)) for name, weight in policy.items())


@pytest.mark.parametrize("mode", ["ddp-offload"])
def test_two_ranks_with_offloaded_8bit_moments_train_the_run_of_one(runs, mode):
    ours, single = runs / mode / "8-bit", runs / "single" / "8-bit"
    assert any(moment.dtype == torch.uint8 for moment in read_weights(ours / "checkpoints/step-000002").values())
    torch.testing.assert_close(read_weights(ours / "model"), read_weights(single / "model"), atol=2e-5, rtol=0)


@pytest.mark.parametrize("mode", CONVERTING)
def test_sharded_ranks_go_on_from_8bit_moments(runs, mode):
    actual, expected = (gradient(runs / name / "converted", 2) for name in (mode, "single"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", CONVERTING)
def test_sharded_masters_begin_at_a_float32_adapters_exact_values(runs, mode):
    actual = load_file(runs / mode / "adapter/checkpoints/step-000001/weights.safetensors")
    expected = load_file(runs / "single/grpo, adapters alone/checkpoints/step-000002/weights.safetensors")
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_loads_at_another_number_of_ranks(runs, models, tmp_path, mode):
    assert_same_run(runs / mode / "resumed", runs / "single" / RESUMED)
    copy_first_step(runs / mode / RESUMED, tmp_path / "run")
    assert_same_run(run(models, tmp_path / "run", RESUMED), runs / "single" / RESUMED)


@pytest.mark.parametrize("seed", range(20))
def test_ranks_get_about_as_many_tokens(seed):
    random = np.random.default_rng(seed)
    count, sizes = int(random.integers(1, 6)), random.lognormal(6, 1, random.integers(1, 40)).astype(int).tolist()
    owners = balance_tokens(sizes, random.integers(count, size=len(sizes)).tolist(), count)
    loads = np.bincount(owners, sizes, count)
    assert loads.max() - loads.min() <= 1.1 * max(sizes)
    assert balance_tokens(sizes, owners, count) == owners


@pytest.mark.parametrize(
    ("ranks", "overrides", "named"),
    [
        (2, [], "train.parallel is none"),
        (4, ["train.parallel=fsdp"], "at least 4"),
        (2, ["train.parallel=ddp", "rollout.engine=vllm", "rollout.tensor_parallel=2"], "lightrft serve"),
        (1, ["train.parallel=fsdp", "train.zero_stage=2"], "no effect unless"),
    ],
)
def test_what_cannot_work_is_refused(audio_model, tmp_path, monkeypatch, no_weights, ranks, overrides, named):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(UserError, match=named):
        lightrft.train(small_config(audio_model, tmp_path, *overrides), audio_rows(4), [varied])
