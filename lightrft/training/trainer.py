"""What the loop asks of a kind of training, and what all kinds store."""

import math
from pathlib import Path
from typing import Any

from lightrft import ranks
from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.training.checkpoint import Damaged, list_checkpoints, read_state, read_tensors, save_checkpoint
from lightrft.training.learner import Learner
from lightrft.training.optimizer import CRITIC, Named

Metrics = dict[str, Any]


class Trainer:
    """Every rank calls each method, and gets the same metrics."""

    learner: Learner
    config: Config
    eval_set: Dataset | None

    def step(self, step: int) -> Metrics:
        """Train one step. The metrics hold `tokens` and `skipped_updates`."""
        raise NotImplementedError

    def evaluate(self, step: int) -> Metrics:
        """Empty if there is nothing to evaluate on."""
        raise NotImplementedError

    def check(self, step: int, metrics: Metrics) -> None:
        """Raise if the step that has just been logged shows that the run must stop."""

    def stored(self) -> tuple[dict[str, Named], dict[str, Any]]:
        """The tensors and the plain values that a resume needs."""
        optimizer = self.learner.optimizer
        return {"weights": optimizer.stored_weights(), "optimizer": optimizer.stored_moments()}, {}

    def save(self, run: Path, step: int, keep: int) -> None:
        save_checkpoint(run, "step", step, *self.stored(), keep)

    def restore(self, checkpoint: Path) -> None:
        self.learner.optimizer.restore(read_tensors(checkpoint, "weights"), read_tensors(checkpoint, "optimizer"))

    def keep_if_best(self, run: Path, step: int, metrics: Metrics) -> None:
        """Store the weights alone, if this evaluation has the highest reward so far, or the lowest loss."""
        highest = metrics.get("eval/success", metrics.get("eval/reward"))
        score = -metrics["eval/loss"] if "eval/loss" in metrics else highest
        if score is None or self.eval_set is None:
            return
        test = {"data": self.eval_set.fingerprint, **self.config.eval.model_dump(mode="json", exclude={"every"})}
        if score > ranks.first_does(lambda: _best_score(run, test)):
            weights = (own for own in self.learner.optimizer.stored_weights() if not own[0].startswith(CRITIC))
            save_checkpoint(run, "best", step, {"weights": weights}, {"score": score, "eval": test}, keep=1)


def _best_score(run: Path, test: dict[str, Any]) -> float:
    """A score on other rows or with other sampling is no rival."""
    try:
        states = [read_state(own) for own in list_checkpoints(run, "best")]
    except Damaged:
        return -math.inf
    rivals = (state for state in states if all(test.get(key) == value for key, value in state["eval"].items()))
    return max((float(state["score"]) for state in rivals), default=-math.inf)
