"""`consensus` and `ctc`, the starting model's votes, and the guard against a collapse."""

import json
import math
from itertools import groupby, product

import numpy as np
import pytest
import soundfile
import tiny
import transformers
from helpers import assert_same_end, noise, read_log, read_weights, small_config, tone
from scored import group_of, make_rewards, rewards_of

import lightrft
from lightrft import Config, UserError
from lightrft.commands.preflight import Preflight
from lightrft.config.data import DataConfig
from lightrft.data.sources.catalog import open_source
from lightrft.errors import RunError
from lightrft.training.guards import CollapseGuard
from lightrft.training.memory import plan_run
from lightrft.types import Media, Votes

PETS = ["cat", "dog", "hen"]


@pytest.fixture(scope="module")
def recognizer(tmp_path_factory):
    return tiny.write_recognizer(tmp_path_factory.mktemp("ctc"))


@pytest.fixture
def clips(tmp_path):
    (folder := tmp_path / "my clips" / "day 1").mkdir(parents=True)
    for number in range(6):
        soundfile.write(folder / f"{number}.wav", tone(4000 + 800 * number, 200 + 150 * number)["array"], 16_000)
    return folder.parent


def heard(texts, samples=4000, rate=16_000, **columns):
    group = group_of(texts, **columns)
    group.prompt.media = [Media("audio", "clip", noise(samples)["array"].astype(np.float32), rate)]
    return group


@pytest.mark.parametrize(
    ("texts", "columns", "expected"),
    [
        (["A big cat.", "a big cat", "a big hat here", ""], {}, [1.5 / 3, 1.5 / 3, 2 / 9, 0]),
        (["今天好", "今天 好。", "明天好"], {}, [5 / 6, 5 / 6, 2 / 3]),
        (["", "[music]", "you"], {}, [0.5, 0.5, 0]),
        (["", "<think>hm", "<think>hm"], {}, [0, 0, 0]),
        (["B", "<answer>dog</answer>", "cat", "A or B"], {"choices": PETS, "answer": "cat"}, [1, 1, 0, 0]),
        (["cat", "dog", "cow", "cow"], {"choices": PETS}, [1, 1, 0, 0]),
        (["(B)", "The answer is B.", "C"], {}, [1, 1, 0]),
        (["So \\boxed{1/2}", "0.5", "\\boxed{3}", "-0.5"], {}, [1, 1, 0, 0]),
    ],
)
def test_consensus_within_a_group(texts, columns, expected):
    assert rewards_of(["consensus"], [group_of(texts, **columns)]) == pytest.approx(expected)


def test_a_collapsed_group_earns_nothing_from_the_starts_votes():
    group = group_of(["you", "you", "you", "a cat"])
    group.prompt.votes = Votes("words", ["a cat", "a hat"])
    assert rewards_of(["consensus"], [group]) == [0, 0, 0, 0.75]


def test_ctc_is_the_sum_over_alignments_from_one_pass(recognizer):
    model = transformers.AutoModelForCTC.from_pretrained(recognizer)
    processor = transformers.AutoProcessor.from_pretrained(recognizer)
    group = heard(["a", "<answer>Ab.</answer>", "", "a b a b", "<think>a"], samples=1600)
    inputs = processor(group.prompt.media[0].data, sampling_rate=16_000, return_tensors="pt")
    probs = model(**inputs).logits[0].softmax(-1).tolist()
    assert len(probs) == 3
    totals, ids = {}, processor.tokenizer.convert_tokens_to_ids(["<pad>", "A", "B"])
    for path in product(range(3), repeat=3):
        text = "".join("_AB"[symbol] for symbol, _ in groupby(path) if symbol)
        totals[text] = totals.get(text, 0) + math.prod(p[ids[symbol]] for p, symbol in zip(probs, path, strict=True))

    rewards, passes = make_rewards(["ctc"], ctc={"path": str(recognizer)}), []
    rewards.speech_models[0].model.register_forward_hook(lambda *_: passes.append(1))
    rewards.score([group, group])
    expected = [totals[text] ** (1 / 3) for text in ("A", "AB", "")] + [0, 0]
    assert [completion.reward for completion in group.completions] == pytest.approx(expected, rel=1e-4)
    assert len(passes) == 1
    for samples, rate in ((10, 16_000), (4000, 8000)):
        rewards.score([odd := heard(["a"], samples, rate)])
        assert 0 < odd.completions[0].reward < 1
    for text, spelled in {
        "It\u2019s 21, café-bar!": "IT'S TWENTY ONE CAFE BAR",
        "'0' 007 105": "ZERO ZERO ZERO SEVEN ONE HUNDRED AND FIVE",
        "好 " + "9" * 40: "好 " + "9" * 40,
    }.items():
        assert rewards.speech_models[0].spelled(text) == spelled


def test_ctc_refuses_what_it_cannot_judge(recognizer, whisper, monkeypatch, tmp_path):
    with pytest.raises(UserError, match="must be a CTC model"):
        make_rewards(["ctc"], ctc={"path": str(whisper)})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "facebook").mkdir()
    (tmp_path / "facebook" / "wav2vec2-base-960h").symlink_to(recognizer)
    rewards = make_rewards(["ctc"])
    rewards.check_row(heard([], language="en-GB").prompt)
    with pytest.raises(UserError, match="needs one clip"):
        rewards.check_row(group_of([]).prompt)
    with pytest.raises(UserError, match="only English"):
        rewards.check_row(heard([], language="German").prompt)


def test_a_folder_of_clips_is_a_source(clips):
    (clips / "._0.wav").write_bytes(b"macOS")
    (clips / "notes.txt").write_text("hello")
    [table] = open_source(str(clips), DataConfig(), held_out=False)
    assert [table.base / row["audio"] for row in table.rows] == [clips / "day 1" / f"{n}.wav" for n in range(6)]
    (clips / "test").mkdir()
    (clips / "day 1" / "5.wav").rename(clips / "test" / "5.WAV")
    with pytest.raises(UserError, match="no split named train"):
        open_source(str(clips), DataConfig(), held_out=False)
    (clips / "day 1").rename(clips / "train")
    assert [len(open_source(str(clips), DataConfig(), held_out)[0].rows) for held_out in (False, True)] == [5, 1]


@pytest.mark.parametrize(
    ("files", "rows"),
    [
        ({"call log.csv": "agent,seconds\nana,3.5\n", "export.json": "{", "a.mp4": "?"}, 6),
        ({f"day 1/{n}{end}.json": f'{{"file": "{n}.wav"}}' for n, end in enumerate(["", ".wav"])}, 6),
        ({"rows.csv": "audio,answer\nday 1/0.wav,Hi\n"}, 1),
        ({"day 1/0.json": '[{"audio": "0.wav", "end": 0.1}, {"audio": "0.wav", "start": 0.1}]'}, 2),
        ({"train.csv": "prompt,answer\nWhy?,So\n"}, 1),
    ],
)
def test_notes_beside_clips_are_named_and_not_taken_for_rows(clips, capsys, files, rows):
    for name, text in files.items():
        (clips / name).write_text(text)
    [table] = open_source(str(clips), DataConfig(), held_out=False)
    assert len(table.rows) == rows
    assert (f"{len(files)} files are left out: {min(files)}" in capsys.readouterr().err) == (rows == 6)


def test_whisper_trains_on_a_bare_folder_and_resumes_with_the_starts_votes(whisper, recognizer, clips, tmp_path):
    def train(name, steps):
        overrides = [f"data.train={clips}", "rewards={consensus: 1, ctc: 1}", f"reward_settings.ctc.path={recognizer}"]
        overrides += ["model.processor.language=en", "rollout={prompts: 2, samples: 4}", f"train.steps={steps}"]
        return lightrft.train(small_config(whisper, tmp_path / name, *overrides, "train.lr=1e-2"))

    train("resumed", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTRFT_CACHE", str(tmp_path / "another cache"))
        resumed = train("resumed", 3)
    assert_same_end(resumed, whole := train("whole", 3))
    assert Config.load(whole / "config.yaml").rollout.max_new_tokens == 10 * 0.5 + 8
    for line in read_log(whole):
        assert line["grad_norm"] > 0
        assert line["reward"] == pytest.approx(line["reward/consensus"] + line["reward/ctc"])
        assert 0 <= line["same_answers"] < 0.9
    assert json.loads((whole / "environment.json").read_text())["ctc"]


def test_a_chat_model_is_paid_by_the_start_however_far_it_moves(audio_model, recognizer, tmp_path):
    rows, seen = [{"prompt": "?", "audio": noise(4000, n)} for n in range(3)], {}

    def note_votes(completion, row):
        seen.setdefault(row["audio"]["array"][0], set()).add(repr(row.prompt.votes))
        return sum(completion.encode()) % 7

    overrides = [f"reward_settings.ctc.path={recognizer}", "train.lr=0.1", "train.steps=3", "eval.max_new_tokens=4"]
    config = small_config(audio_model, tmp_path / "run", *overrides)
    run = lightrft.train(config, rows[:2], ["consensus", "ctc", note_votes], eval_dataset=rows[2:])
    assert [len(votes - {"None"}) for votes in seen.values()] == [1, 1, 1]  # the trial call has none
    last = read_log(run)[-1]
    assert last["eval/reward_skips/consensus"] == last["reward_failures/ctc"] == 0

    def planned(rewards, *overrides):
        preflight = Preflight("train", small_config(audio_model, tmp_path / "plan", *overrides), rewards)
        return plan_run(preflight.config, preflight.workload(preflight.run(*preflight.open_training(rows)))).phases

    weights = sum(weight.numel() for weight in read_weights(recognizer).values())
    phases = planned(["ctc"], overrides[0])
    assert phases["speech"]["activations"] > 0
    assert all(phase["speech models"] == 4 * weights for phase in phases.values())
    assert "speech" not in planned(["consensus"])


def test_one_reply_cannot_be_evaluated_by_consensus_alone(audio_model, tmp_path):
    rows, config = [{"prompt": "?", "audio": noise(3000)}], small_config(audio_model, tmp_path, "eval.max_new_tokens=2")
    with pytest.raises(UserError, match=r"raise eval\.samples"):
        lightrft.evaluate(config, rows, ["consensus"])


def test_a_run_that_collapses_is_stopped(audio_model, tmp_path):
    rows = [{"prompt": "?", "audio": noise(3000, n)} for n in range(8)]
    overrides = ["rollout={prompts: 8, samples: 16, max_new_tokens: 1}", "train={steps: 60, lr: 0.02}"]
    overrides += ["algorithm.kl.coef=0", "reward_settings.consensus.voters=group"]
    with pytest.raises(RunError, match="no longer depend on the clip"):
        lightrft.train(small_config(audio_model, tmp_path, *overrides), rows, ["consensus"])
    assert read_log(tmp_path)[-1]["same_answers"] > 0.9
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("answer", "columns", "bound", "stops"),
    [
        (lambda n: "A", lambda n: {"choices": [f"pet {n}", f"toy {n}"]}, 0.9, True),
        (lambda n: "dog", lambda n: {"choices": np.roll(PETS, n).tolist()}, 0.9, True),
        (lambda n: "", lambda n: {}, 0.9, True),
        (lambda n: "", lambda n: {}, None, False),
        (lambda n: "no" if n % 5 == 4 else "yes", lambda n: {"choices": ["yes", "no"]}, 0.9, False),
        (lambda n: f"please call room {n}", lambda n: {}, 0.9, False),
    ],
)
def test_the_guard_tells_a_collapse_from_similar_answers(answer, columns, bound, stops):
    config = Config.load({"model": {"path": "unused"}, "rollout": {"max_same_answers": bound}})
    guard = CollapseGuard(make_rewards(["consensus"]), config)

    def watch():
        for number in range(20):
            group = group_of([answer(number)] * 2, **columns(number))
            group.prompt.index = number
            guard.add([group])
            guard.check(is_last=False)

    if stops:
        with pytest.raises(RunError, match="same answer"):
            watch()
    else:
        watch()
        assert guard.streak == 0
