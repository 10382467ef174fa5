"""TensorBoard and Weights & Biases. Each gets a step's training and evaluation together, on the axis `step`."""

from pathlib import Path
from typing import Any, Protocol

from lightrft.config import Config
from lightrft.errors import UserError, require_extra


class Sink(Protocol):
    def log(self, step: int, numbers: dict[str, float]) -> None: ...

    def close(self, has_failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, run: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # It hides what a killed run logged for the steps that are now done again.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=first_step, flush_secs=10)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self.writer.add_scalar(name, value, step)

    def close(self, has_failed: bool) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, run: Path, first_step: int, config: Config) -> None:
        import wandb

        assert config.report.wandb
        options, mark = config.report.wandb.model_dump(), run / ".wandb-id"
        options |= {"name": options["name"] or run.resolve().name, "config": config.model_dump(mode="json")}
        if first_step and mark.exists():
            options |= {"id": mark.read_text(), "resume": "allow"}
        try:
            self.run = wandb.init(dir=run, reinit="create_new", **options)
        except wandb.Error as error:
            raise UserError(f"Weights & Biases: {error} Run `wandb login`, or set report.wandb.mode=offline.") from None
        mark.write_text(self.run.id)
        # Its own counter only goes up, and would drop the steps that a resumed run does again.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self.run.log({"step": step, **numbers})

    def close(self, has_failed: bool) -> None:
        self.run.finish(int(has_failed))


def check_sinks(config: Config) -> None:
    if settings := config.report.wandb:
        require_extra("wandb")
        import wandb

        own = wandb.setup().settings
        if (settings.mode or own.mode) == "online" and not (own.api_key or own.identity_token_file or _in_netrc(own)):
            raise UserError("Weights & Biases has no key. Run `wandb login`, or set report.wandb.mode=offline.")


def _in_netrc(settings: Any) -> bool:
    import requests

    return requests.utils.get_netrc_auth(settings.base_url) is not None


def open_sinks(config: Config, run: Path, first_step: int) -> list[Sink]:
    sinks: list[Sink] = [Wandb(run, first_step, config)] if config.report.wandb else []
    return [*sinks, TensorBoard(run, first_step)] if config.report.tensorboard else sinks
