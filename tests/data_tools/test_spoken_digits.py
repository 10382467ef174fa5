import soundfile
from helpers import noise, run_tool

from lightrft import write_rows


def test_only_its_own_output_is_replaced_and_other_names_are_counted(tmp_path, capsys):
    def content(folder):
        return {file: file.read_bytes() for file in (tmp_path / folder).rglob("*.*")}

    for seed, folder in enumerate(("mine/clips", "other")):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("7_theo_0", "7_theo_2", "seven"):
            soundfile.write(tmp_path / folder / f"{name}.wav", noise(2000, seed)["array"], 8000)
    write_rows(tmp_path / "rows" / "test.jsonl", [{"prompt": "Mine"}])
    assert run_tool("spoken_digits", tmp_path / "other", tmp_path / "out") == 0
    assert "1 files are not named" in capsys.readouterr().err
    before = content(".")
    for source, out, code in (
        ("mine/clips", "mine", 2),
        ("other", "mine", 2),
        ("other", "rows", 2),
        ("other", "out", 0),
    ):
        assert run_tool("spoken_digits", tmp_path / source, tmp_path / out) == code
    assert content(".") == before
