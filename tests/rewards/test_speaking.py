"""A model that speaks, from `sft` to `predict`: its rewards, its metrics and its report."""

import json
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import tiny
import tiny_speech
import torch
import transformers
from helpers import make_policy, noise, prompts_for, read_log, run_command, small_config, tone
from safetensors.torch import load_file

import lightrft
from lightrft import RunError, UserError
from lightrft.commands.preflight import Preflight
from lightrft.config.model import ModelConfig
from lightrft.data.sources.files import write_rows
from lightrft.models.codecs import Mimi
from lightrft.models.families.text_to_speech import TextToSpeech
from lightrft.models.listeners import Recognizer, SpeakerEncoder
from lightrft.report.health import Health
from lightrft.rewards.base import RewardFn
from lightrft.rewards.builtin.transcript import speech_score
from lightrft.rewards.failures import training_rewards
from lightrft.rewards.judges.speech import held_out_errors
from lightrft.rewards.manager import RewardManager
from lightrft.rollout import add_text
from lightrft.types import Completion, Group, Media, Speech, completions_of


@pytest.fixture(scope="module")
def parts(composed_speech, tmp_path_factory):
    """The model, and the settings of its rewards."""
    make = tmp_path_factory.mktemp
    listeners = {"model": str(tiny.write_recognizer(make("ctc"))), "eval_model": str(tiny.write_whisper(make("asr")))}
    settings = {"intelligibility": listeners | {"unit": "character", "language": "en"}}
    settings["voice"] = {"model": str(tiny_speech.write_speaker_encoder(make("speaker")))}
    return composed_speech, settings


def config_of(parts, output, *overrides):
    rewards = "rewards={intelligibility: 1, voice: 0.5}", f"reward_settings={json.dumps(parts[1])}"
    return small_config(parts[0], output, *rewards, "rollout.max_new_tokens=12", *overrides)


def test_the_rewards_are_those_of_one_clip_at_a_time_and_a_fault_ranks_last(parts, tmp_path, monkeypatch):
    policy, heard = make_policy(parts[0]), []
    [prompt] = prompts_for(policy.family, [{"prompt": "A cab.", "voice": noise(9000), "voice_text": "Ah."}])
    first, [end] = policy.family.first_code_id, policy.family.stop_ids
    codes = np.random.default_rng(0).integers(4, size=(4, 9, 2))
    ids = (codes + first + [0, 4]).reshape(4, -1).tolist()
    spoken = [Completion([*own, end]) for own in (ids[0], ids[1][:16], ids[2])]
    faulty = [Completion(ids[0], finish_reason="length"), Completion([end]), Completion([*ids[3][:4], end])]
    decode, silent = Mimi._decode, len(policy.family.codec.encode(prompt.voice.data)) + 2
    monkeypatch.setattr(Mimi, "_decode", lambda codec, batch: decode(codec, batch) * (batch.shape[1] != silent))
    add_text(groups := [Group(prompt, spoken + faulty)], policy)

    def loudness(completion, waveform, sample_rate):
        heard.append((len(waveform), sample_rate))
        return -5.0

    RewardManager(["intelligibility", "voice", loudness], config_of(parts, tmp_path)).score(groups)
    assert heard == [(9 * 1920, 24_000), (8 * 1920, 24_000), (9 * 1920, 24_000)]
    assert [each.errors["voice"] for each in faulty] == ["it never stops", "it cannot be decoded", "it is silent"]
    ranked = training_rewards(spoken + faulty)
    assert max(map(ranked.get, faulty)) < min(map(ranked.get, spoken))

    mimi = transformers.MimiModel.from_pretrained(policy.family.codec.path)
    recognizer, encoder = parts[1]["intelligibility"]["model"], parts[1]["voice"]["model"]
    processor, ctc = (
        each.from_pretrained(recognizer) for each in (transformers.AutoProcessor, transformers.AutoModelForCTC)
    )
    xvector = transformers.AutoModelForAudioXVector.from_pretrained(encoder)

    def inputs(samples):
        return processor(audio=soxr.resample(samples, 24_000, 16_000), sampling_rate=16_000, return_tensors="pt")

    with torch.no_grad():
        voice = xvector(**inputs(prompt.voice.data)).embeddings
        for completion, own in zip(spoken, (codes[0], codes[1][:8], codes[2]), strict=True):
            frames = torch.tensor(np.concatenate([policy.family.codec.encode(prompt.voice.data), own]))
            clip = inputs(mimi.decode(frames.T[None]).audio_values[0, 0, -len(own) * 1920 :].clamp(-1, 1).numpy())
            assert completion.speech.heard == processor.batch_decode(ctc(**clip).logits.argmax(-1))[0]
            similarity = torch.cosine_similarity(xvector(**clip).embeddings, voice).item()
            assert completion.rewards["voice"] == pytest.approx(similarity, abs=1e-4)
            assert completion.rewards["intelligibility"] == speech_score("a cab", completion.speech.heard, "character")


def speak(monkeypatch, *faults):
    """Give each group's clips these faults. A valid clip has as many samples as its place in the group."""

    def add_speech(family, groups):
        for group in groups:
            for place, (completion, fault) in enumerate(zip(group.completions, faults, strict=True)):
                clip = Media("audio", "", np.zeros(place, np.float32), 16_000)
                completion.speech = Speech(group.prompt.text_to_say, clip, fault=fault)
                completion.finish_reason = "length" if fault == "it never stops" else "stop"

    monkeypatch.setattr(TextToSpeech, "add_speech", add_speech)


@pytest.mark.parametrize(
    ("values", "bounds", "weight", "overrides"),
    [
        ((0.0, 0.0), (-1.0, 1.0), 1, ()),
        ((-1.0, 1.0), (-1.0, 1.0), 1, ("algorithm.name=gdpo",)),
        ((-1.0, 1.0), (-1.0, 1.0), -1, ("algorithm.name=dapo",)),
        ((0.0, 1.0), None, 1, ()),
        ((-3.0, 0.0), None, -2, ("algorithm.name=gdpo",)),
        ((-3.0, -2.0), None, 1, ("algorithm.reward.clip=1",)),
    ],
)
def test_a_fault_trains_strictly_last_at_its_logged_value(
    composed_speech, tmp_path, monkeypatch, values, bounds, weight, overrides
):
    speak(monkeypatch, None, None, "it is silent", "it never stops")

    def score(groups):
        return [values[len(completion.speech.clip.data)] for completion in completions_of(groups)]

    reward = RewardFn("own", score, bounds=bounds, show_call=str)
    monkeypatch.setattr(RewardManager, "find", lambda *_: reward)
    trained = []
    monkeypatch.setattr(RewardManager, "summarize_sources", lambda _, own: trained.append(training_rewards(own)) or {})
    settings = "rollout.samples=4", "rollout.max_new_tokens=4", "train.steps=1", *overrides
    run = lightrft.train(small_config(composed_speech, tmp_path, *settings), [{"prompt": "a"}] * 2, {score: weight})
    for group in read_log(run, "samples"):
        advantages = [completion["advantage"] for completion in group["completions"]]
        assert max(advantages[2:]) < min(advantages[:2])
    rewards = list(trained[0].values())
    assert rewards[2] == rewards[3] < min(rewards[:2])
    assert read_log(run)[-1]["reward"] == pytest.approx(np.mean(rewards))


def test_a_run_whose_clips_all_fail_names_the_fault(parts, tmp_path, monkeypatch):
    speak(monkeypatch, "it is silent", "it is silent")
    rows = [{"prompt": "a", "voice": noise(2000), "voice_text": "Ah."}] * 2
    with pytest.raises(RunError, match=r"100% of the clips.*row \d.*it is silent"):
        lightrft.train(config_of(parts, tmp_path, "rollout.samples=2", "train.steps=1"), rows)


def test_digits_count_however_they_are_written_and_no_clip_loses_more_than_its_words():
    for text, heard in (("four two", "42."), ("Four, two", "4-2"), ("It is 42.", "IT IS FORTY TWO"), ("42", "42")):
        assert speech_score(text, heard, "word") == 1
    assert speech_score("four two six", "4, 3, 6", "word") == 1 - jiwer.wer("four two six", "four three six")
    assert speech_score("four", "", "word") == 0
    assert held_out_errors({"text": "a b", "heard": "a b", "eval_heard": "a c"}, "word").total == 1
    assert held_out_errors({"text": "a b", "eval_heard": "a b " * 50}, "word").total == 2
    assert held_out_errors({"text": "a b", "fault": "it is silent"}, "word").total == 2


def test_a_wrong_number_is_not_perfect():
    wrong = "1.5|15, -5|5, -5|five, 50%|50, $42.50|$4,250, 1/2|12, seven|007, 0.5|5, .5|5, 1,000,000|1,000, fifteen|1,5"
    for pair in wrong.split(", "):
        for text, heard in (pair.split("|"), reversed(pair.split("|"))):
            assert speech_score(text, heard, "word") < 1 and speech_score(text, heard, "character") < 1, pair
    right = {
        "four zero one": ("401", "4-0-1", "4, 0, 1.", "FOUR OH ONE"),
        "zero four one": ("0-41.", "0,4,1."),
        "In 1984.": ("IN NINETEEN EIGHTY FOUR",),
        "-0.25%": ("MINUS ZERO POINT TWO FIVE PERCENT",),
        "2,000,000": ("TWO MILLION", "2000000"),
    }
    for text, transcripts in right.items():
        assert [speech_score(text, heard, "word") for heard in transcripts] == [1] * len(transcripts)
    assert speech_score("two six five", "2, 6.5.", "word") == pytest.approx(2 / 3)


def test_sft_then_rl_then_predict(parts, tmp_path, monkeypatch, capsys):
    encoded, encode = [], Mimi._encode
    monkeypatch.setattr(Mimi, "_encode", lambda codec, clip: encoded.append(len(clip)) or encode(codec, clip))
    for name, samples in (("a", 3001), ("b", 5001), ("voice", 4001)):
        soundfile.write(tmp_path / f"{name}.wav", tone(samples)["array"], 16_000)
    voice = {"voice": "voice.wav", "voice_text": "Ah."}
    write_rows(train := tmp_path / "train.jsonl", [{"text": name, "wav": f"{name}.wav"} | voice for name in "ab"])
    write_rows(test := tmp_path / "test.jsonl", [{"text": text, "wav": None} | voice for text in ("c <b>", "d")])
    data = f"data.train={train}", "data.columns={prompt: text}"
    start = lightrft.sft(small_config(parts[0], tmp_path / "sft", *data, "data.columns.speech=wav", "train.lr=1e-2"))
    assert len(encoded) == 3
    first, last = read_log(start)
    assert first["tokens"] == (3 + 4) * 2 + 2  # frames of two tokens, and a stop for each clip
    assert last["loss"] < first["loss"] < np.log(5) + 1

    overrides = f"model.path={start / 'model'}", f"data.eval={test}", "eval.best=corpus_wer", "eval.max_new_tokens=40"
    config = config_of(parts, tmp_path / "rl", *data, *overrides)
    run = lightrft.train(config)
    last = read_log(run)[-1]
    assert last["logprob_gap"] < 1e-4 < last["grad_norm"]
    assert last["seconds_per_word"] >= 0.08 and last["failed_clips"] >= last["truncated"] and "pitch_spread" in last
    speeches = [line["completions"][0]["speech"] for line in read_log(run, "eval")[-2:]]
    assert any("eval_heard" in speech for speech in speeches)
    assert last["eval/corpus_wer"] == sum(held_out_errors(speech, "word").total for speech in speeches) / 2
    assert "eval_heard" not in (run / "samples.jsonl").read_text()
    page = json.loads(re.search(r'type="application/json">(.*?)</script>', (run / "report.html").read_text())[1])
    stages = [stage["completions"][0] for row in page["answers"] for stage in row["stages"]]
    for shown in (stages, [each for group in page["groups"] for each in group["completions"]]):
        played = [each for each in shown if "heard" in each["speech"]]
        assert played and all("mp3" in page["media"][each["media"][0]["preview"]] for each in played)

    twice = "eval.samples=2", "eval.temperature=1"
    capsys.readouterr()
    assert run_command("predict", run, "--prompt", "e") == 2
    assert "--out" in capsys.readouterr().err
    assert run_command("predict", run, test, *twice, "--out", tmp_path / "said") == 0
    files = capsys.readouterr().out.splitlines()[-4:]
    assert sorted(files) == sorted(map(str, (tmp_path / "said").iterdir()))
    waveforms = [own for row in lightrft.predict(run, test, overrides=twice) for own in row["waveforms"]]
    assert any(map(len, waveforms))
    for file, waveform in zip(files, waveforms, strict=True):
        np.testing.assert_allclose(soundfile.read(file)[0], waveform, atol=1e-4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.engine=vllm", "valid at each position"),
        ("rewards.repetition=1", "reads text"),
        ("algorithm.teacher.path=other", "does not support algorithm.teacher"),
        ("algorithm.mask_truncated=true", "never stopping"),
        ("model.stop_tokens=[a]", "stop_tokens"),
        ("reward_settings.intelligibility.language=klingon", "Whisper does not know"),
        ("train.seed=1", "reference clip"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(parts, tmp_path, no_weights, override, message):
    with pytest.raises(UserError, match=message):
        lightrft.train(config_of(parts, tmp_path, override), [{"prompt": "a"}] * 2)


def with_context(model, tokens, folder):
    config = json.loads((shutil.copytree(model, folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))
    return str(folder)


def test_an_unset_limit_is_20_seconds_for_every_command(parts, tmp_path):
    model = with_context(parts[0], 4096, tmp_path / "model")
    soundfile.write(tmp_path / "a.wav", tone(3001)["array"], 16_000)
    write_rows(train := tmp_path / "train.jsonl", [{"prompt": text, "speech": "a.wav"} for text in "ab"])
    settings = {"model": {"path": model, "device": "cpu"}, "data": {"train": str(train)}}
    settings |= {"rollout": {"prompts": 2}, "train": {"steps": 1}, "output": str(tmp_path / "sft")}
    run = lightrft.sft(lightrft.Config.load(settings))
    stored = lightrft.Config.load(run / "config.yaml")
    assert stored.rollout.max_new_tokens == stored.eval.max_new_tokens == 20 * 25
    assert json.loads((run / "model" / "lightrft.json").read_text())["settings"]["eval"]["max_new_tokens"] == 500
    assert run_command("sft", run / "config.yaml", "train.steps=2") == 0

    for overrides, limits in (([], (500, 500)), (["rollout.max_new_tokens=600"], (600, 600))):
        config = lightrft.Config.load(settings, overrides)
        preflight = Preflight("train", config, [lambda completion, waveform: 0.0])
        workload = preflight.workload(preflight.run(*preflight.open_training()))
        assert (config.rollout.max_new_tokens, config.eval.max_new_tokens) == limits
        assert preflight.algorithm.max_new_tokens == workload.train.completion == limits[0]


def test_a_listener_loads_the_tensors_of_a_pickled_file_and_nothing_else(parts, tmp_path):
    original, policy = parts[1]["voice"]["model"], ModelConfig(path=parts[0], device="cpu")
    folder = shutil.copytree(original, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, clip = load_file(f"{original}/model.safetensors"), Media("audio", "", noise(9000)["array"], 16_000)
    torch.save(tensors, folder / "pytorch_model.bin")
    old, new = SpeakerEncoder(str(folder), policy), SpeakerEncoder(original, policy)
    torch.testing.assert_close(old.embed([clip]), new.embed([clip]))
    before = old.fingerprint
    torch.save(tensors | {"folder": folder}, folder / "pytorch_model.bin")
    assert SpeakerEncoder(str(folder), policy).fingerprint != before
    with pytest.raises(UserError, match="more than tensors"):
        SpeakerEncoder(str(folder), policy).embed([clip])


def test_filter_counts_a_failed_clip_as_0_and_fits_the_limit_to_the_model(parts, tmp_path, monkeypatch):
    speak(monkeypatch, None, None, "it is silent", "it never stops")
    model = with_context(parts[0], 64, tmp_path / "model")
    (tmp_path / "own.py").write_text("def own(completion, waveform):\n    return 2.0 * len(waveform) - 1\n")
    write_rows(train := tmp_path / "train.jsonl", [{"prompt": "a"}])
    settings = {"model": {"path": model}, "data": {"train": str(train)}, "rollout": {"samples": 4}}
    settings |= {"rewards": {f"{tmp_path}/own.py:own": 1}, "output": str(tmp_path / "run")}
    (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
    # 256 tokens would not fit the context.
    assert run_command("filter", config, tmp_path / "kept.jsonl") == 0
    assert json.loads((tmp_path / "kept.jsonl").read_text())["pass_rate"] == 0.25


@pytest.mark.parametrize("language", ["English", None])
def test_whisper_hears_what_its_own_generate_does_without_a_warning(parts, monkeypatch, language):
    path, warnings = parts[1]["intelligibility"]["eval_model"], []
    whisper = Recognizer(path, ModelConfig(path=parts[0], device="cpu"), language)
    clips = [noise(16_000)["array"], tone(16_000)["array"]]
    monkeypatch.setattr(transformers.generation.utils.logger, "warning_once", warnings.append)
    heard = whisper.transcribe([Media("audio", "", clip, 16_000) for clip in clips])
    assert not warnings
    inputs = whisper.extractor(clips, sampling_rate=16_000, return_tensors="pt")
    options = {"task": "transcribe", "language": language, "force_unique_generate_call": True}
    ids = whisper.model.generate(**inputs, **options, max_new_tokens=38, do_sample=False)
    assert heard == [text.strip() for text in whisper.tokenizer.batch_decode(ids, skip_special_tokens=True)]


def test_a_text_model_is_refused_the_rewards(parts, text_model, tmp_path, no_weights):
    with pytest.raises(UserError, match="for a model that speaks"):
        lightrft.train(config_of(parts, tmp_path, f"model.path={text_model}"), [{"prompt": "a"}] * 2)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"seconds_per_word": 0.3}, "rushes"),
        ({"seconds_per_word": 0.49}, "drags"),
        ({"pitch_spread": None}, "goes flat"),
        ({"failed_clips": 0.2}, "silence"),
        ({"pitch_spread": 2.0}, "goes flat"),
        ({"truncated": 0.2}, "never stops"),
        ({"seconds_per_word": 0.37, "pitch_spread": 4.0}, None),
    ],
)
def test_a_drift_is_warned_of(change, warning):
    line = {"reward": 0.5, "seconds_per_word": 0.4, "pitch_spread": 3.0, "truncated": 0.0, "failed_clips": 0.0}
    health = Health({}, [line | {"step": step} for step in range(5)])
    warnings = [text for step in range(5, 10) for text in health.observe(line | change | {"step": step})]
    assert [warning in text for text in warnings] == [True] * bool(warning)
