"""What is shown while a run trains. All of it follows from the run folder, and none of it stops the run."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightrft.config import Config
from lightrft.report.health import Health
from lightrft.report.page import write_page
from lightrft.report.sinks import open_sinks
from lightrft.utils.console import log, warn
from lightrft.utils.run_files import read_environment, read_metrics

_MOST_TIME = 0.02  # of a run, for refreshing its page


@contextmanager
def reporting(config: Config, run: Path, settle: Callable[[], None]) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    """Yield what is called with each step's metrics, once they are logged. `settle` waits for the run's files."""
    settings, earlier = config.report, read_metrics(run)
    health = Health(read_environment(run), earlier)
    sinks = open_sinks(config, run, earlier[-1]["step"] + 1 if earlier else 0)
    due, has_failed = 0.0 if settings.every_seconds else math.inf, True

    def refresh() -> float:
        started = time.monotonic()
        with _only_warning(f"{run / 'report.html'} could not be written"):
            settle()
            write_page([run], run / "report.html", settings.max_mb)
        return time.monotonic() - started

    def report(step: int, metrics: dict[str, Any]) -> None:
        nonlocal due
        for sink in list(sinks):
            sinks.remove(sink)
            with _only_warning(f"{type(sink).__name__} gets no more metrics"):
                sink.log(step, {name: float(own) for name, own in metrics.items() if own is not None})
                sinks.append(sink)
        for sign in health.observe(metrics | {"step": step}):
            warn(sign)
        if step and time.monotonic() >= due:
            due = max(settings.every_seconds or 0, refresh() / _MOST_TIME) + time.monotonic()

    log(f"Curves and samples go to {run / 'report.html'}")
    try:
        yield report
        has_failed = False
    finally:
        refresh()
        for sink in sinks:
            with _only_warning(f"{type(sink).__name__} may lack the last metrics"):
                sink.close(has_failed)


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"{what}: {error}")
