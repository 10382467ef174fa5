"""The multi-node launcher, with two nodes of one rank each on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from helpers import ROOT, read_log, small_config

from lightrft import write_rows


@pytest.fixture
def launch(text_model, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hello"}, {"prompt": "Good morning"}])
    (tmp_path / "reward.py").write_text("def varied(completion, row):\n    return sum(completion.encode()) % 7\n")
    config = small_config(text_model, "run", "data.train=rows.jsonl", "rewards.reward.py:varied=1", "train.steps=99999")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    started = []

    def until_step(step):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            variables = {"NODES": "2", "GPUS": "1", "HEAD": "127.0.0.1", "PORT": str(probe.getsockname()[1])}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": os.path.dirname(sys.executable) + ":" + os.environ["PATH"]}
        command = [ROOT / "examples/distributed/multi_node.sh", "train", "config.yaml", "train.parallel=fsdp"]
        for node in "01":
            with (tmp_path / f"node{node}.log").open("w") as log:
                environment = os.environ | variables | {"NODE": node}
                started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log))
        while f"step {step}/" not in (tmp_path / "node0.log").read_text():
            assert all(node.poll() is None for node in started[-2:]), (tmp_path / "node0.log").read_text()[-4000:]
            time.sleep(0.05)
        return started[-2:]

    yield until_step
    for node in (node for node in started if node.poll() is None):
        for process in (*psutil.Process(node.pid).children(recursive=True), node):
            process.kill()


def test_sigterm_on_one_node_saves_and_a_killed_rank_ends_the_job(launch, tmp_path):
    first, second = launch(3)
    second.send_signal(signal.SIGTERM)
    assert first.wait(120) and second.wait(120)
    stopped = read_log(tmp_path / "run")[-1]["step"]
    assert (tmp_path / "run" / "checkpoints" / f"step-{stopped:06d}").is_dir()

    first, second = launch(stopped + 2)
    psutil.Process(second.pid).children()[0].kill()
    assert first.wait(120) and second.wait(120)
    output = (tmp_path / "node0.log").read_text()
    assert f"Resuming from step {stopped}" in output
    assert "error: Another rank has ended" in output
    steps = [line["step"] for line in read_log(tmp_path / "run")]
    assert steps == list(range(1, len(steps) + 1))
