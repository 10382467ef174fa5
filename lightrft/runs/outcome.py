"""How a run has ended and whether it has learnt anything, as outcome.json tells the report."""

import json
from pathlib import Path
from typing import Any, Literal

from lightrft.redaction import redact
from lightrft.types import Metrics
from lightrft.utils import distributed
from lightrft.utils.console import warn
from lightrft.utils.files import replacing

Status = Literal["running", "finished", "stopped", "failed"]
_FILE = "outcome.json"


class Outcome:
    """Counts a run's finished steps, and the updates that had a gradient to learn from."""

    def __init__(
        self, run: Path, steps: int, metadata: dict[str, Any], earlier: list[Metrics], completions: int
    ) -> None:
        """`earlier` are the lines of metrics.jsonl before a resume. A step samples that many `completions`."""
        self.run, self.steps, self.completions = run, steps, completions
        advantage = metadata.get("preset", {}).get("advantage")
        self.needs_mixed_groups = advantage not in ("gae", "webrl", "reinforce") and "teacher" not in metadata
        self.updates = 0
        self.error: str | None = None  # the latest error that kept a step from learning
        self.idle_reason = ""  # why the latest step learnt nothing, if no error was the cause
        for line in earlier:
            if "lr" in line:  # step 0 has only an evaluation
                self._count(line)
        self.new_steps = self.failed_steps = 0  # since the resume: all, and those that an error left with no update

    def add(self, metrics: Metrics) -> None:
        """Count a step that has just finished."""
        self.new_steps += 1
        self.failed_steps += self._count(metrics)

    def _count(self, metrics: Metrics) -> bool:
        """Count a step's updates, or note why it had none. Returns whether an error left it with none."""
        updates = metrics.get("updates", 1) - metrics["skipped_updates"]
        is_flat = self.needs_mixed_groups and metrics.get("flat_groups") == 1
        if error := (is_flat or not updates) and _error_in(metrics, updates, self.completions):
            self.error = error
        elif not updates:
            self.idle_reason = "every group was left out, by algorithm.filter, mask_truncated or kl.stop_at"
        elif not (metrics["lr"] or metrics.get("critic/lr")):
            self.idle_reason = "train.lr is 0"
        elif metrics["grad_norm"] == 0 and not metrics.get("critic/grad_norm"):
            self.idle_reason = "the rewards of each group were all equal" if is_flat else "every gradient was 0"
        else:
            self.updates += updates
        return bool(error) and not updates

    @property
    def has_failed(self) -> bool:
        """Whether an error has kept the run from learning anything so far, or anything since it resumed."""
        return bool(self.error) and (not self.updates or 0 < self.failed_steps == self.new_steps)

    def why_nothing_was_learnt(self) -> str | None:
        """A sentence on the cause, if no step has learnt anything."""
        if self.updates:
            return f"Nothing was learnt since the run resumed, because {self.error}." if self.has_failed else None
        return f"Nothing was learnt, because {cause}." if (cause := self.error or self.idle_reason) else None

    def write(self, status: Status, step: int, reason: str | None = None) -> None:
        """Write outcome.json on rank 0. A failure only warns, because it must not hide the error that is recorded."""
        reason = redact(reason)
        record = {"status": status, "reason": reason, "step": step, "steps": self.steps, "updates": self.updates}
        if distributed.rank() == 0:
            try:
                with replacing(self.run / _FILE) as file:
                    file.write(json.dumps(record, indent=2).encode() + b"\n")
            except OSError as error:
                warn(f"{self.run / _FILE} could not be written: {error}")


def _error_in(metrics: Metrics, updates: int, completions: int) -> str | None:
    """The error that may be why a step had nothing to learn from."""
    if metrics.get("lost_episodes"):
        return "the environment lost its episodes"
    # A few failures beside equal rewards are not the cause, and each step has warned of them.
    if (share := metrics.get("failed_clips") or 0) > 1 / 4:
        return f"{share:.0%} of the clips never stopped, were silent or could not be decoded"
    failures = {
        key.partition("/")[2]: count or 0 for key, count in metrics.items() if key.startswith("reward_failures/")
    }
    if failed := [name for name, count in failures.items() if count > completions / 4]:
        return f"the reward '{failed[0]}' failed"
    if not updates and metrics["skipped_updates"]:
        return "every gradient was not finite and was skipped"
    if not updates and metrics.get("flat_groups") is not None and metrics["reward"] is None:
        return "no reward applied to any completion"
    return None


def read_outcome(run: Path) -> dict[str, Any]:
    """How the run in this folder last ended. Empty if that is not known."""
    try:
        return dict(json.loads((run / _FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
