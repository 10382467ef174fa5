import subprocess
import sys

import pytest
from helpers import ROOT, TORCHRUN, read_log, small_config

import lightrft


def test_two_sharded_ranks_play_the_same_phases_as_one(text_model, tmp_path):
    file = ROOT / "tests/environments.py"
    lightrft.write_rows(tasks := tmp_path / "tasks.jsonl", [{"n": n, "turns": 1 + n % 3} for n in range(6)])
    settings = [f"agent={{environment: '{file}:Echo', side_by_side: 2, replay: {{max_perplexity: 1000}}}}"]
    settings += [f"agent.curriculum.proposer={file}:harder", "algorithm.name=webrl", f"data.train={tasks}"]
    config = small_config(text_model, tmp_path / "one", *settings, "rollout.prompts=3", "train={steps: 3, lr: 1e-5}")
    one = lightrft.train(config)
    command = [sys.executable, *TORCHRUN, "--nproc-per-node", "2", "-m", "lightrft", "train", one / "config.yaml"]
    subprocess.run([*command, "train.parallel=fsdp", f"output={tmp_path / 'two'}"], check=True, timeout=300)
    for name in ("success", "pairs", "replayed_pairs", "accepted_tasks", "loss", "grad_norm", "critic/loss"):
        actual, expected = ([line[name] for line in read_log(run)] for run in (tmp_path / "two", one))
        assert actual == pytest.approx(expected, rel=1e-3), name
        assert any(expected), name
