"""The ESC-10 example's preparation. `test_recipes.py` runs its configs."""

import runpy
import sys
from collections import Counter

import numpy as np
import soundfile
import tiny
import torch
from helpers import ROOT, make_policy, noise, prompts_for, run_command

from lightrft.data.sources.files import read_rows

LABELS = ["dog", "rain", "crying_baby", "crackling_fire", "cow"]


def test_the_rows_give_nothing_away_and_the_encoder_is_centred(text_model, tmp_path, monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        runpy.run_path(str(ROOT / "examples" / "audio" / name), run_name="__main__")

    source, out, base = tmp_path / "ESC-50", tmp_path / "out", tmp_path / "base"
    (source / "audio").mkdir(parents=True)
    (source / "meta").mkdir()
    lines = [f"{n}.wav,{n // 20 + 1},{LABELS[n % 5]}" for n in range(40)]
    (source / "meta" / "esc50.csv").write_text("\n".join(["filename,fold,category", *lines]))
    for n in range(40):
        soundfile.write(source / "audio" / f"{n}.wav", np.pad(noise(9600, n)["array"], (500 * n, 900)), 16_000)
    run_example("esc10.py", source, out)

    train, test, form = (read_rows(out / f"{split}.jsonl") for split in ("train", "test", "format"))
    assert Counter(row["answer"] for row in test) == dict.fromkeys(["dog", "rain", "baby", "fire"], 4)
    assert Counter(row["choices"].index(row["answer"]) for row in test) == dict.fromkeys(range(4), 4)
    assert not {row["audio"] for row in test} & {row.get("audio") for row in train + form}
    assert sum(own["completion"].strip() == row["answer"] for own, row in zip(form, train, strict=True)) < len(form) / 2
    assert np.mean(soundfile.read(out / "clips" / "7.wav")[0] != 0) > 0.99  # the sound, without the silence around it

    assert run_command("compose", "--encoder", tiny.write_whisper(tmp_path / "whisper"), "--llm", text_model, base) == 0
    run_example("centre.py", base, out / "train.jsonl")
    policy = make_policy(base)
    prompts = prompts_for(policy.family, [row | {"audio": str(out / row["audio"])} for row in train[::4]])
    features = torch.cat([policy.family.encode(policy.model, *policy.family.items(own)) for own in prompts])
    assert features.mean(0).abs().max() < 1e-4 < features.std()
