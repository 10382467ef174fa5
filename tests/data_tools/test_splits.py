"""What the converters share: finding splits, and writing nothing over a user's files."""

import datasets
import pytest
import splits
from helpers import run_tool

from lightrft import UserError, read_rows, write_rows

ROW = {"question": "How many?", "answer": "#### 2"}


def find_splits(folder, names):
    for name in names:
        write_rows(folder / name, [ROW])
    files_by_split = splits.find_splits(str(folder))
    return {split: [str(file.relative_to(folder)) for file in files] for split, files in files_by_split.items()}


@pytest.mark.parametrize(
    ("expected", "ignored"),
    [
        ({"train": ["rows.jsonl"]}, [".cache/test.jsonl", "README.md"]),
        ({"train": ["train.jsonl"], "val": ["val.jsonl"]}, ["train_socratic.jsonl", "solutions.jsonl"]),
        ({"train": ["train/0.jsonl", "train/1.jsonl"], "test": ["math_Test.jsonl"]}, ["latest.jsonl"]),
        ({"train": ["train_val.jsonl"]}, []),
        ({"test": ["data/test-1-of-2.jsonl", "data/test-2-of-2.jsonl"]}, []),
    ],
)
def test_splits_are_found_by_their_names(tmp_path, expected, ignored):
    assert find_splits(tmp_path, [*ignored, *(name for names in expected.values() for name in names)]) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["README.md"], "no file of rows"),
        (["train.jsonl", "train_100.jsonl"], "several tables"),
        (["train_v0.jsonl", "train_v1.jsonl"], "several tables"),
        (["train-0.jsonl", "train-2.jsonl"], "several tables"),
        (["train-0-of-3.jsonl", "train-2-of-3.jsonl"], "only 2 of 3 shards"),
    ],
)
def test_an_unclear_or_incomplete_split_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        find_splits(tmp_path, names)


def test_a_data_set_that_was_saved_to_disk(tmp_path):
    table = datasets.Dataset.from_list([ROW] * 3)
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "in")
    assert run_tool("gsm8k", tmp_path / "in", tmp_path / "out") == 0
    assert {file.stem: len(read_rows(file)) for file in (tmp_path / "out").iterdir()} == {"train": 3, "test": 1}


def test_a_hub_name_is_downloaded_and_a_missing_path_is_not(tmp_path, monkeypatch):
    write_rows(tmp_path / "main" / "test.jsonl", [ROW])
    monkeypatch.setattr(splits, "snapshot_download", lambda name, **_: {"openai/gsm8k": tmp_path}[name])
    assert splits.find_splits("openai/gsm8k", "main") == {"test": [tmp_path / "main" / "test.jsonl"]}
    for source, message in (("openai/other", "could be downloaded"), ("./missing", "does not exist")):
        with pytest.raises(UserError, match=message):
            splits.find_splits(source)


def test_an_empty_folder_is_filled_and_a_used_one_is_refused(tmp_path, capsys):
    out = tmp_path / "\x1b[31mout"
    out.mkdir()
    write_rows(tmp_path / "test.jsonl", [ROW])
    assert run_tool("gsm8k", tmp_path / "test.jsonl", out) == 0
    write_rows(tmp_path / "test.jsonl", [ROW] * 2)
    assert run_tool("gsm8k", tmp_path / "test.jsonl", out) == 2
    assert len(read_rows(out / "test.jsonl")) == 1
    printed = "".join(capsys.readouterr())
    assert r"\x1b[31mout already exists" in printed and "\x1b" not in printed
