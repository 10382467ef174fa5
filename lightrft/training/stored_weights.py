"""The weights that a path names: a model, an adapter, a run folder or one of its checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lightrft.config import Config
from lightrft.config.model import ModelConfig
from lightrft.console import warn
from lightrft.errors import UserError
from lightrft.models.adapter import merge_adapter, read_adapter
from lightrft.models.names import DiskNames
from lightrft.models.network import Network
from lightrft.models.policy import Policy
from lightrft.models.source import model_folder, weights_fingerprint
from lightrft.runs import read_environment
from lightrft.training.checkpoint import list_checkpoints, read_state, read_tensors
from lightrft.training.optimizer import CRITIC, load_weights_into


@dataclass
class Weights:
    """What `model.path` names."""

    path: Path
    base: ModelConfig  # the model to load
    tune: Callable[[Policy, Path], None] | None = None  # puts the weights of `path` into it


def find_weights(config: Config) -> Weights:
    settings, path = config.model, Path(config.model.path).expanduser()
    plain = settings.model_copy(update={"lora": None, "train": ["language"]})
    if (path / "adapter_config.json").is_file():
        return Weights(
            path, plain.model_copy(update={"path": read_adapter(path).base_model_name_or_path}), merge_adapter
        )
    if not (run := run_of(path)):
        run = run_of(Path(config.output).expanduser())
        if run and read_environment(run)["config"]["model"]["path"] == settings.path:
            warn(f"{settings.path} is the model before training. For the trained one, add model.path={config.output}")
        return Weights(path, plain)
    if read_environment(run)["command"] == "reward-model":
        raise UserError(
            f"{run} trained a reward model, which answers no questions. Its metrics.jsonl has its accuracy."
        )
    if checkpoint := checkpoint_of(path):
        trained = model_of(checkpoint)
        processor = settings.processor or trained.processor
        kept = {"path": trained.path, "lora": trained.lora, "train": trained.train, "processor": processor}
        return Weights(checkpoint, settings.model_copy(update=kept), load_checkpoint)
    if not (run / "model").is_dir():
        raise UserError(f"{run} has neither a checkpoint nor a final model yet.")
    return Weights(run / "model", plain.model_copy(update={"path": str(run / "model")}))


def run_of(source: Path) -> Path | None:
    """The run folder that `source` is, or whose checkpoint it is."""
    run = source.resolve().parent.parent if (source / "state.json").is_file() else source
    return run if (run / "environment.json").is_file() else None


def checkpoint_of(source: Path) -> Path | None:
    return source if (source / "state.json").is_file() else next(reversed(list_checkpoints(source)), None)


def model_of(checkpoint: Path) -> ModelConfig:
    """The `model` section that a checkpoint's weights belong to."""
    run = checkpoint.resolve().parent.parent
    environment = read_environment(run)
    read_state(checkpoint, verify=True)
    settings = Config.load(environment["config"]).model
    # The very files that the run read: its path may be relative, and a hub model may have changed since.
    if Path(environment["model_folder"]).is_dir():
        settings.path = environment["model_folder"]
    if weights_fingerprint(model_folder(settings.path, weights=True)) != environment["model_fingerprint"]:
        raise UserError(f"The weights of {settings.path} are not those that {run} started from.")
    return settings.model_copy(update={"dtype": environment["hardware"]["dtype"].removeprefix("torch.")})


def load_checkpoint(network: Network, checkpoint: Path) -> None:
    weights = {name: own for name, own in read_tensors(checkpoint, "weights").items() if not name.startswith(CRITIC)}
    load_weights_into(DiskNames(network).trained, weights)
