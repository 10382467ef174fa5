"""Every shipped config and launcher, for a step on a tiny model. A new one is picked up by its place."""

import re
import sys

import pytest
import soundfile
import tiny
from helpers import ROOT, noise, read_log, run_command, run_script
from media import picture, video

from lightrft import Config
from lightrft.data.sources.files import write_rows

CONFIGS = sorted((ROOT / "configs").rglob("*.yaml"))
LAUNCHERS = sorted((ROOT / "examples").rglob("run_*.sh"))
# The fixture that stands in for a config's model, by a part of its path.
STAND_INS = {
    "Qwen2-Audio": "audio_model",
    "runs/spoken-digits": "audio_model",
    "runs/esc10": "audio_model",
    "Qwen2.5-Omni": "omni",
    "Qwen2.5-VL": "qwen_vl",
    "Qwen3-VL": "qwen3_vl",
    "SmolVLM": "smolvlm",
    "Qwen2.5-1.5B": "text_model",
    "Distill-Qwen": "text_model",
    "SmolLM2": "text_model",
}
SMALL = ["train.steps=1", "train.epochs=null", "rollout.prompts=2", "rollout.max_new_tokens=3", "eval.max_new_tokens=3"]


@pytest.mark.parametrize(
    "path",
    [own for own in CONFIGS if not ((c := Config.load(own)).reward_settings.model or c.agent)],
    ids=lambda path: path.stem,
)
def test_a_shipped_config_trains_a_step(path, request, tmp_path):
    config = Config.load(path)
    stand_in = next(name for part, name in STAND_INS.items() if part in config.model.path)
    model = request.getfixturevalue(stand_in)
    soundfile.write(tmp_path / "clip.wav", noise(4000)["array"], 16_000)
    picture(60, 80).save(tmp_path / "picture.png")
    (tmp_path / "video.mp4").write_bytes(video(1, sound=True))
    media = {"audio": "clip.wav"} if stand_in in ("audio_model", "omni") else {"image": "picture.png"}
    media = {"video": "video.mp4"} if "video" in config.data.model_fields_set else media
    row = {"prompt": "Which?", "choices": ["1", "2"], "answer": "2", "chosen": "2", "rejected": "1"}
    row |= {} if stand_in == "text_model" else media
    write_rows(rows := tmp_path / "rows.jsonl", [row] * 2)
    overrides = [f"model.path={model}", f"data.train={rows}", f"data.eval={rows}", f"output={tmp_path / 'run'}", *SMALL]
    if (config.algorithm.minibatches or 1) > 2:
        overrides.append("algorithm.minibatches=2")
    if config.algorithm.critic.warmup_steps:  # or the policy would sit the one step out
        overrides.append("algorithm.critic.warmup_steps=0")
    if config.rewards:  # a random model earns none of the recipe's own, which would leave nothing to learn from
        overrides.append(f"rewards.{ROOT}/tests/helpers.py:varied=1")
    command = "train" if config.rewards else "reward-model" if "pairs" in config.data.train else "sft"
    assert run_command(command, path, *overrides) == 0
    last = read_log(tmp_path / "run")[-1]
    assert last["step"] == 1
    assert last["grad_norm"] > 0
    assert not config.rewards or last["logprob_gap"] < 1e-4
    assert not any(value for name, value in last.items() if "reward_failures/" in name)


@pytest.mark.parametrize(
    "script", [own for own in LAUNCHERS if "OUT=" not in own.read_text()], ids=lambda path: path.stem
)
def test_a_launcher_finds_its_config_and_passes_overrides_on(script, tmp_path):
    done = run_script(script, "train.stepz=1", cwd=tmp_path, GPUS=1)
    assert done.returncode == (1 if "8gpu" in script.name else 2)  # torchrun has a code of its own
    assert "Unknown config key 'train.stepz'" in done.stderr


def test_the_spoken_digits_launcher(test_data, text_model, tmp_path):
    whisper = tiny.write_whisper(tmp_path / "whisper")
    assert run_command("compose", "--encoder", whisper, "--llm", text_model, tmp_path / "my run" / "base") == 0
    script = ROOT / "examples" / "audio" / "run_spoken_digits.sh"
    done = run_script(script, test_data / "fsdd", "train.steps=2", "train.seed=1", cwd=tmp_path, OUT="my run")
    assert done.returncode == 0, done.stderr
    assert "480 training and 120 held-out" in done.stdout
    assert re.search(r"Evaluation at step 2: accuracy", done.stdout)


def test_the_three_stage_launcher(test_data, text_model, tmp_path):
    whisper = tiny.write_whisper(tmp_path / "whisper")
    assert run_command("compose", "--encoder", whisper, "--llm", text_model, tmp_path / "run" / "base") == 0
    script = ROOT / "examples" / "audio" / "run_spoken_digits_rlhf.sh"
    done = run_script(script, test_data / "fsdd", "train.steps=2", cwd=tmp_path, OUT="run", DIGITS=2)
    assert done.returncode == 0, done.stderr
    last = read_log(tmp_path / "run" / "ppo")[-1]
    assert last["reward"] == last["reward/model"] != 0
    assert last["grad_norm"] > 0
    assert "eval/accuracy" in last


@pytest.mark.parametrize("workload", ["long-tail", "omni"])
def test_the_benchmark_runs(workload, request, tmp_path):
    model = request.getfixturevalue("omni") if workload == "omni" else "tiny"
    small = f"model.path={model}", "rollout.prompts=1", "rollout.samples=2", "rollout.max_new_tokens=8"
    options = workload, *small, "--steps", 2, "--micro-batches", 2
    done = run_script(sys.executable, ROOT / "benchmarks" / "step_time.py", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "times faster" in done.stdout
