"""`lightrft compose --centre-on`."""

import pytest
import soundfile
import tiny
import torch
from helpers import make_policy, noise, prompts_for, run_command

from lightrft.data.sources.files import write_rows


@pytest.fixture
def compose(text_model, tmp_path):
    def run(rows):
        write_rows(tmp_path / "rows.jsonl", rows)
        parts = "--encoder", tiny.write_whisper(tmp_path / "whisper"), "--llm", text_model
        return run_command("compose", *parts, "--centre-on", tmp_path / "rows.jsonl", tmp_path / "model")

    return run


def test_the_encoders_mean_is_0_over_the_distinct_clips(compose, tmp_path, capsys):
    rows = [{"prompt": "Which?", "audio": str(tmp_path / f"{number}.wav")} for number in range(3)]
    for number, row in enumerate(rows):
        soundfile.write(row["audio"], noise(4000 * (number + 1), number)["array"], 16_000)
    assert compose([*rows, rows[0], {"prompt": "No clip."}]) == 0
    assert "3 clips, from 5 of 5 rows" in capsys.readouterr().out

    policy = make_policy(tmp_path / "model")
    family = policy.family
    features = torch.cat([family.encode(policy.model, *family.items(prompt)) for prompt in prompts_for(family, rows)])
    assert features.mean(0).abs().max() < 1e-4 < features.std()


@pytest.mark.parametrize(("row", "message"), [({}, "has no clips"), ({"audio": "missing.wav"}, "row 1")])
def test_rows_without_a_usable_clip_leave_no_model(compose, tmp_path, capsys, row, message):
    assert compose([{"prompt": "Which?"} | row]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("*model*"))
