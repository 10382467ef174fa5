"""Each GPU launcher's header names the smallest common GPU, the host memory and the disk that its plan needs."""

import json
import re
import shutil
from dataclasses import replace
from functools import cache

import pytest
import tiny
import tiny_newer
import tiny_speech
import transformers
from helpers import ROOT, run_script
from tiny_families import copy_real_files

from lightrft import Config
from lightrft.agents.tools.interaction import ToolInteraction
from lightrft.algorithms.algorithm import Algorithm
from lightrft.models.codecs import open_codec
from lightrft.models.families import load_family
from lightrft.models.listeners import Recognizer
from lightrft.training.memory.budgets import make_plan
from lightrft.training.memory.device import gpu_by_name, named_gpu
from lightrft.training.memory.workload import Lengths, Workload

COMMON_GB = [16, 24, 40, 48, 80]
LAUNCHERS = [path for path in sorted((ROOT / "examples").rglob("run_*.sh")) if "CPU" not in path.read_text()]
# The test data lacks these, so they have Qwen2.5-VL's tokenizer and the shape that Qwen2.5-1.5B's config publishes.
QWEN_1_5B = {
    "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 1536, "intermediate_size": 8960,
    "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True,
}  # fmt: skip
SHAPES = {
    "Qwen2.5-1.5B": QWEN_1_5B,
    "Qwen2.5-1.5B-Instruct": QWEN_1_5B,
    "DeepSeek-R1-Distill-Qwen-1.5B": QWEN_1_5B | {"tie_word_embeddings": False},
}
# Llama-3.2-1B's, with Llasa's vocabulary, and whisper-large-v3-turbo's.
LLASA_1B = {
    "model_type": "llama", "vocab_size": 193_800, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
}  # fmt: skip
TURBO = {
    "vocab_size": 51_866, "num_mel_bins": 128, "d_model": 1280, "encoder_layers": 32, "decoder_layers": 4,
    "encoder_attention_heads": 20, "decoder_attention_heads": 20, "encoder_ffn_dim": 5120, "decoder_ffn_dim": 5120,
}  # fmt: skip


def speech_models(config, folder):
    """The codec and the recognisers of configs/llasa.yaml at their real sizes, without weights."""
    listeners = config.reward_settings.intelligibility
    assert (listeners.model, listeners.eval_model) == ("openai/whisper-large-v3-turbo", "facebook/wav2vec2-base-960h")
    transformers.Xcodec2Config().save_pretrained(folder / "codec")
    transformers.WhisperConfig(**TURBO).save_pretrained(whisper := tiny.write_whisper(folder / "whisper"))
    transformers.Wav2Vec2Config().save_pretrained(ctc := tiny.write_recognizer(folder))
    for recognizer in (whisper, ctc):
        (recognizer / "model.safetensors").unlink()
    recognizers = [Recognizer(str(path), config.model, None) for path in (whisper, ctc)]
    return [open_codec(str(folder / "codec"), config.model), *recognizers]


def write_real_shape(name, models, folder):
    """The real config beside another model's processor: the test data has no tokenizer that transformers loads."""
    if name.startswith("gemma"):
        shutil.copyfile(models / "gemma-4-E2B" / "config.json", tiny_newer.write_gemma4(folder) / "config.json")
    elif name == "Llasa-1B":
        (tiny_speech.write_llasa(folder) / "config.json").write_text(json.dumps(LLASA_1B))
    elif name.startswith("Qwen3.5"):
        copy_real_files(models, "Qwen3-VL-4B-Instruct", folder)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        shutil.copyfile(models / name / "config.json", folder / "config.json")
    else:  # transformers' defaults are the 1.7B model's
        transformers.Qwen3ASRConfig().save_pretrained(tiny_newer.write_qwen3_asr(folder))
    (folder / "model.safetensors").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def real_family(test_data, tmp_path_factory):
    @cache
    def load(hub_name):
        name, folder = hub_name.split("/")[1].replace("Omni-3B", "Omni-3B-derived"), tmp_path_factory.mktemp("real")
        if name in ("gemma-4-E2B-it", "Qwen3-ASR-1.7B-hf", "Qwen3.5-0.8B", "Llasa-1B"):
            write_real_shape(name, test_data / "models", folder)
        else:
            copy_real_files(test_data / "models", "Qwen2.5-VL-3B-Instruct" if name in SHAPES else name, folder)
        for index in (test_data / "models" / name).glob("model.safetensors.index.json"):
            shutil.copyfile(index, folder / index.name)
        if name in SHAPES:
            (folder / "preprocessor_config.json").unlink()
            (folder / "config.json").write_text(json.dumps(SHAPES[name]))
        return load_family(Config.load({"model": {"path": folder}}).model), {}

    return load


def arguments_of(script, folder):
    """What the launcher passes to `lightrft`, and on how many GPUs."""
    for name in ("lightrft", "torchrun"):
        (folder / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (folder / name).chmod(0o755)
    words = run_script(script, cwd=folder, PATH=f"{folder}:/usr/bin:/bin").stdout.splitlines()
    if "--nproc-per-node" in words:
        return words[words.index("lightrft") + 1 :], int(words[words.index("--nproc-per-node") + 1])
    return words, 1


def longest_rows(config, family, new_tokens):
    """Prompts at the config's limit that are all media. Without a limit: a 30 s clip and its question, or a video."""
    is_video = "video" in config.data.model_fields_set
    prompt = config.data.max_prompt_tokens or (4096 if is_video else 1024)
    kind = "vision" if is_video or "audio" not in family.modalities else "audio"
    media = {"audio": 0, "vision": 0, kind: prompt}
    return Lengths(10_000, 50, prompt, new_tokens, 50, prompt + new_tokens, media, media)


@pytest.mark.parametrize("script", LAUNCHERS, ids=lambda path: path.stem)
def test_a_launcher_names_the_smallest_gpu_that_it_fits(script, real_family, tmp_path):
    (command, path, *overrides), gpus = arguments_of(script, tmp_path)
    family, shapes = real_family(Config.load(path).model.path)
    config = Config.load(path, [*overrides, f"model.path={family.folder}"])
    train, held_out = (longest_rows(config, family, part.max_new_tokens) for part in (config.rollout, config.eval))
    algorithm = Algorithm(config)
    networks = (bool(algorithm.kl_coef), algorithm.has_critic) if command == "train" else (False, False)
    sets = train if command == "train" else None, held_out if config.data.eval else None
    workload = Workload(command, family, *sets, *networks, algorithm.preset.minibatches, shapes)
    if config.has_tools:  # a sample is then a whole episode
        workload = ToolInteraction(config).limit_workload(workload)
    if family.speaks:
        workload.speech_models = speech_models(config, tmp_path)
    shape = workload.shape(config.model)
    if "gemma" not in script.name:  # the test data lacks some of Qwen's indices, whose files have at most 5 GB
        shape.files = replace(shape.files, largest=min(shape.files.largest, 5e9))
    plans = {size: make_plan(config, workload, named_gpu(config.model, size, gpus)) for size in COMMON_GB}
    smallest = min(size for size, plan in plans.items() if plan.fits)

    header = script.read_text()
    assert f"For {'one GPU' if gpus == 1 else f'{gpus} GPUs'} of {smallest} GB" in header
    plan = plans[smallest]
    if "T4" in header:
        plan = make_plan(config, workload, gpu_by_name(config.model, "T4", 1))
        assert plan.fits
    host = plan.host_peak + (gpus - 1) * (plan.host_phases["a step"] + plan.beside_device.process)
    stated = re.search(r"about (\d+) GB of host memory and (\d+) GB of disk", header).groups()
    assert list(map(int, stated)) == pytest.approx([host / 1e9, plan.beside_device.disk / 1e9], rel=0.05, abs=1.5)
    assert ("train.export=adapter" in header) == config.model.has_adapters
