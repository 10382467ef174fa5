"""Models that speak: each format's prompt, its valid tokens and its codec, against stock transformers."""

import json

import numpy as np
import pytest
import soundfile
import tiny_speech
import torch
import transformers
from helpers import make_policy, noise, nudge, prompts_for, sample, tone

from lightrft import UserError
from lightrft.config.data import DataConfig
from lightrft.config.model import ModelConfig
from lightrft.config.rollout import Sampling
from lightrft.data.dataset import Dataset
from lightrft.models.families import load_family
from lightrft.models.prosody import is_silent, pitch_spread
from lightrft.models.reference import ReferenceModel
from lightrft.rollout import add_text
from lightrft.rollout.builtin.engine import BuiltinEngine
from lightrft.types import Media, completions_of

# The prompts of the published code, without and with a reference voice, and a slot's first token and size.
LLASA = (
    "<|im_start|>user\nConvert the text to speech:<|TEXT_UNDERSTANDING_START|>{}<|TEXT_UNDERSTANDING_END|><|im_end|>\n"
    "<|im_start|>assistant\n<|SPEECH_GENERATION_START|>"
)
NEUTTS = "user: Convert the text to speech:<|TEXT_PROMPT_START|>{}<|TEXT_PROMPT_END|>\nassistant:" + tiny_speech.ENDS[0]
ORPHEUS = "<custom_token_3><|im_start|>{}<|eot_id|><custom_token_4><custom_token_5><custom_token_1>"
FORMATS = {
    "llasa": (LLASA.format("Hi."), LLASA.format("Ah. Hi.") + "{}", "<|s_0|>", 1, 4),
    "neutts": (NEUTTS.format("Hi."), NEUTTS.format("Ah. Hi.") + "{}", "<|speech_0|>", 1, 4),
    "orpheus": (
        ORPHEUS.format("Hi."),
        ORPHEUS.format("Ah.") + "{}<custom_token_2><custom_token_6>" + ORPHEUS.format("Hi."),
        *("<custom_token_10>", 7, 4096),
    ),
    "composed": (" Hi." + tiny_speech.ENDS[0], " Ah. Hi." + tiny_speech.ENDS[0] + "{}", "<|codec_token_0|>", 2, 4),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_its_published_prompt_and_the_logprobs_of_transformers_over_the_valid_tokens(name, tmp_path):
    plain, cloned, first_code, slots, size = FORMATS[name]
    folder = getattr(tiny_speech, f"write_{name}")(tmp_path)
    policy = make_policy(folder)
    family, tokenizer = policy.family, policy.family.tokenizer
    prompts = prompts_for(family, [{"prompt": "Hi."}, {"prompt": "Hi.", "voice": noise(2000), "voice_text": "Ah."}])
    voice = family.speech_ids(prompts[1].voice)
    assert len(voice) / family.codec.token_rate == pytest.approx(0.125, abs=0.08)
    assert [tokenizer.decode(prompt.token_ids) for prompt in prompts] == [plain, cloned.format(tokenizer.decode(voice))]

    groups = sample(policy, prompts, max_new_tokens=9, temperature=0.7)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    first = tokenizer.convert_tokens_to_ids(first_code)
    end = tokenizer.convert_tokens_to_ids("<custom_token_2>" if name == "orpheus" else tiny_speech.ENDS[1])
    expected = []
    for group in groups:
        for ids in (completion.token_ids for completion in group.completions):
            logits = stock(torch.tensor([group.prompt.token_ids + ids])).logits[0, -len(ids) - 1 : -1]
            for position, token in enumerate(ids):
                start = first + position % slots * size
                valid = [*range(start, start + size), *[end] * (position % slots == 0)]
                expected.append((logits[position, valid] / 0.7).log_softmax(-1)[valid.index(token)])
    expected = torch.stack(expected)
    sampled = torch.tensor([logprob for each in completions_of(groups) for logprob in each.logprobs])
    trained = policy(groups, 0.7).logprobs
    for logprobs in (sampled, trained, ReferenceModel(policy)(groups, 0.7).logprobs):
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    gradients = (
        torch.autograd.grad(logprobs.sum(), model.get_input_embeddings().weight)[0]
        for logprobs, model in ((trained, policy.model), (expected, stock))
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)

    add_text(groups, policy)
    longest = max(completions_of(groups), key=lambda completion: len(completion.token_ids))
    frames = (len(longest.token_ids) - (not longest.truncated)) // slots
    assert longest.speech.seconds == pytest.approx(frames / family.codec.frame_rate)
    cloning = max(groups[1].completions, key=lambda completion: len(completion.token_ids))
    reply = cloning.token_ids[: (len(cloning.token_ids) - (not cloning.truncated)) // slots * slots]
    context = voice if name in ("llasa", "composed") else []
    [whole] = family.codec.decode([(np.array(context + reply) - first).reshape(-1, slots) % size])
    length = round(len(reply) / family.codec.token_rate * family.codec.output_rate)
    np.testing.assert_allclose(cloning.speech.clip.data, whole[-length:].clip(-1, 1), atol=1e-4)
    if name == "orpheus":  # as its own decoder takes a frame apart
        a, b, c, d, e, f, g = ((token - first) % size for token in longest.token_ids[:7])
        torch.manual_seed(0)
        own = family.codec.model.decode([torch.tensor([level]) for level in ([a], [b, e], [c, d, f, g])])
        np.testing.assert_allclose(longest.speech.clip.data, own[0, 0], atol=1e-5)
        levels = family.codec.model.encode(torch.tensor(prompts[1].voice.data)[None, None])
        order = (0, 0), (1, 0), (2, 0), (2, 1), (1, 1), (2, 2), (2, 3)
        assert [(token - first) % size for token in voice[:7]] == [levels[level][0, n] for level, n in order]


def test_every_way_of_decoding_keeps_to_the_slots(composed_speech):
    policy, fallback = (nudge(make_policy(composed_speech, share_prompts=shares)) for shares in (True, False))
    prompts = prompts_for(policy.family, [{"prompt": "One"}, {"prompt": "Two words"}])
    groups = sample(policy, prompts, samples=4, max_new_tokens=7)

    padded = BuiltinEngine(policy, None, 1024)
    padded.multi_step = True  # as on a GPU
    others = padded.sample(prompts, [0, 1], Sampling(samples=4, max_new_tokens=7, temperature=1.0))
    for again in (others, sample(fallback, prompts, samples=4, max_new_tokens=7)):
        assert [each.token_ids for each in completions_of(again)] == [each.token_ids for each in completions_of(groups)]
    torch.testing.assert_close(fallback(groups).logprobs, policy(groups).logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"voice": noise(2000)}, "voice_text"),
        ({"voice_text": "Ah."}, "'voice'"),
        ({"voice": "missing.wav", "voice_text": "Ah."}, "missing.wav"),
        ({"prompt": "Say <|codec_token_1|>"}, "own token"),
        ({"system": "Be brief."}, "system"),
        ({"audio": noise(2000)}, "data.columns.speech"),
    ],
)
def test_a_row_that_cannot_be_spoken_is_refused(composed_speech, row, message):
    with pytest.raises(UserError, match=message):
        prompts_for(load_family(ModelConfig(path=composed_speech)), [{"prompt": "Hi."} | row])


def test_a_rows_segment_and_channel_cut_its_speech_and_not_its_voice(composed_speech, tmp_path):
    family, path = load_family(ModelConfig(path=composed_speech)), str(tmp_path / "a.wav")
    samples = np.random.default_rng(0).uniform(-1, 1, (48_000, 2)).astype(np.float32)
    soundfile.write(path, samples, 24_000, "FLOAT")

    def clips(row, column):
        settings = DataConfig(columns={"prompt": "text", "speech": column, "audio": None})
        voice = {"voice": {"path": path, "start": 0.25, "end": 1.75}, "voice_text": "Ah."}
        dataset = Dataset([{"text": "a"} | voice | row], "rows", settings, family)
        return [dataset.clip(0, dataset.row(0), name).data for name in ("speech", "voice")]

    second = {"path": path, "channel": 1}
    nemo = {"audio_filepath": path, "offset": 0.5, "duration": 0.5, "channel_selector": 1}
    recording = {"sources": [{"type": "file", "channels": [0, 1], "source": path}]}
    lhotse = {"id": "a", "type": "MonoCut", "start": 0.5, "duration": 0.5, "channel": 1, "recording": recording}
    for row, column in (
        ({"audio": second, "start": 0.5, "end": 1}, "audio"),
        ({"speech": second | {"start": 0.5, "end": 1}}, "speech"),
        (nemo, "audio_filepath"),
        (lhotse, "recording.sources.0.source"),
    ):
        speech, voice = clips(row, column)
        np.testing.assert_array_equal(speech, samples[12_000:24_000, 1])
        assert len(voice) == 36_000
    with pytest.raises(UserError, match="would not cut it"):
        clips({"audio": path, "start_time": 0.5, "end_time": 1}, "audio")


def test_what_a_template_adds_is_not_to_be_said(composed_speech):
    family = load_family(ModelConfig(path=composed_speech))
    for row, template, columns in (
        ({"prompt": "Hi."}, "tara: {prompt}", {}),
        ({"text": "Hi."}, "tara: {text}", {}),
        ({"prompt": "Other.", "text": "Hi."}, "tara: {text}", {}),
        ({"messages": [{"role": "user", "content": "Hi."}]}, "tara: {prompt}", {}),
        ({"name": "tara", "prompt": "Hi."}, "{name}: {prompt}", {}),
        ({"name": "tara", "text": "Hi."}, "{name}: {text}", {"prompt": "text"}),
    ):
        [prompt] = prompts_for(family, [row], template=template, columns=columns)
        assert (prompt.text, prompt.text_to_say) == (" tara: Hi." + tiny_speech.ENDS[0], "Hi.")
    with pytest.raises(UserError, match="text to say is not known"):
        prompts_for(family, [{"name": "tara", "text": "Hi.", "prompt": "Other."}], template="{name}: {text}")


def test_a_codec_with_other_codes_is_refused(composed_speech):
    with pytest.raises(UserError, match="12 codes"):
        load_family(ModelConfig(path=composed_speech, processor={"codebooks": 3}))


def test_neutts_reads_espeaks_phonemes(tmp_path):
    if not pytest.importorskip("phonemizer.backend").EspeakBackend.is_available():
        pytest.skip("needs espeak-ng")
    family = load_family(ModelConfig(path=tiny_speech.write_neutts(tmp_path), processor={"language": "en-us"}))
    [prompt] = prompts_for(family, [{"prompt": "Two,\nfive."}])
    assert (prompt.text, prompt.text_to_say) == (NEUTTS.format("t\u02c8u\u02d0, f\u02c8a\u026av."), "Two,\nfive.")


def test_neutts_takes_its_language_from_its_name_and_its_input_format_from_its_config(tmp_path):
    folder, auto = tiny_speech.write_neutts(tmp_path / "neutts-nano-french"), {"language": "auto"}
    (other := tmp_path / "mine").symlink_to(folder)
    with pytest.raises(UserError, match=r"Set model\.processor\.language"):
        load_family(ModelConfig(path=other, processor=auto))
    french = load_family(ModelConfig(path=folder, processor=auto))
    assert french.tokenizer.init_kwargs["speech_options"]["language"] == "fr-fr"

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"neuphonic": {"input_format": "BPE"}}))
    [prompt] = prompts_for(load_family(ModelConfig(path=other, processor=auto)), [{"prompt": "It\u2019s \ufb01ne."}])
    assert prompt.text == "<|TEXT_PROMPT_START|>It's fine.<|TEXT_PROMPT_END|>" + tiny_speech.ENDS[0]

    if pytest.importorskip("phonemizer.backend").EspeakBackend.is_available():
        assert not {"-", "("} & set(prompts_for(french, [{"prompt": "Je le vois au football."}])[0].text)


def test_the_pitch_of_a_glide_over_an_octave_spreads_over_half_of_it():
    def clip(samples):
        return Media("audio", "", samples.astype(np.float32), 16_000)

    phase = 2 * np.pi * np.cumsum(110 * 2 ** np.linspace(0, 1, 32_000)) / 16_000
    assert pitch_spread(clip(0.2 * (np.sin(phase) + np.sin(2 * phase) + np.sin(3 * phase)))) == pytest.approx(
        6, abs=0.3
    )
    assert pitch_spread(clip(tone(8000, 200)["array"])) < 0.1
    assert pitch_spread(clip(noise(8000)["array"])) is pitch_spread(clip(np.zeros(10))) is None
    assert is_silent(clip(0.3 + 0.005 * noise(8000)["array"]))
    assert not is_silent(clip(np.pad(0.05 * tone(800)["array"], 16_000)))
