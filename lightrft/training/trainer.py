"""What the loop asks of a trainer, and the checkpoints that every trainer writes."""

import math
from pathlib import Path
from typing import Any

from lightrft.data.dataset import Dataset
from lightrft.runs.checkpoint import (
    CRITIC,
    Damaged,
    NamedTensors,
    list_checkpoints,
    read_state,
    read_tensors,
    save_checkpoint,
)
from lightrft.runs.folder import RunFolder
from lightrft.training.learner import Learner
from lightrft.types import Metrics
from lightrft.utils import distributed


class Trainer:
    """The base of the RL and the supervised trainer. Every rank calls each method, and gets the same metrics."""

    def __init__(self, learner: Learner, run: RunFolder, eval_set: Dataset | None) -> None:
        self.learner, self.run, self.eval_set = learner, run, eval_set
        self.config = run.config

    def step(self, number: int) -> Metrics:
        """Train one step. Steps count from 1. The metrics hold `tokens` and `skipped_updates`."""
        raise NotImplementedError

    def evaluate(self, number: int) -> Metrics:
        """Evaluate after `number` steps. The metrics are empty if there are no held-out rows."""
        raise NotImplementedError

    def check(self, number: int, metrics: Metrics) -> None:
        """Raise if the step that has just been logged shows that the run must stop."""

    def state(self) -> tuple[dict[str, NamedTensors], dict[str, Any]]:
        """The tensors and the plain values that a resume needs."""
        optimizer = self.learner.optimizer
        return {"weights": optimizer.stored_weights(), "optimizer": optimizer.stored_moments()}, {}

    def save(self, number: int) -> None:
        """Write the checkpoint of this step."""
        save_checkpoint(self.run.path, "step", number, *self.state(), self.config.train.keep_checkpoints)

    def restore(self, checkpoint: Path) -> None:
        """Load what `state` gave."""
        self.learner.optimizer.restore(read_tensors(checkpoint, "weights"), read_tensors(checkpoint, "optimizer"))

    def save_if_best(self, number: int, metrics: Metrics) -> None:
        """Store the weights alone, if this evaluation has the highest reward so far, or the lowest loss."""
        highest = metrics.get("eval/success", metrics.get("eval/reward"))
        score = -metrics["eval/loss"] if "eval/loss" in metrics else highest
        if score is None or self.eval_set is None:
            return
        setup = {"data": self.eval_set.fingerprint, **self.config.eval.model_dump(mode="json", exclude={"every"})}
        if score > distributed.run_on_rank0(lambda: _best_score(self.run.path, setup)):
            stored = self.learner.optimizer.stored_weights()
            weights = ((name, weight) for name, weight in stored if not name.startswith(CRITIC))
            save_checkpoint(self.run.path, "best", number, {"weights": weights}, {"score": score, "eval": setup}, 1)


def _best_score(run: Path, setup: dict[str, Any]) -> float:
    """The best stored score. One on other rows or with other sampling is not comparable, and does not count."""
    try:
        states = [read_state(checkpoint) for checkpoint in list_checkpoints(run, "best")]
    except Damaged:
        return -math.inf
    comparable = (state for state in states if all(setup.get(key) == value for key, value in state["eval"].items()))
    return max((float(state["score"]) for state in comparable), default=-math.inf)
