"""`lightrft export`: a model from a run's checkpoint, whether or not the run has finished."""

import shutil
from pathlib import Path

from lightrft.config import Config
from lightrft.config.model import ModelConfig
from lightrft.console import say
from lightrft.errors import UserError
from lightrft.folders import require_unused, written_aside
from lightrft.models.export import export_model
from lightrft.models.families import load_family
from lightrft.models.names import DiskNames
from lightrft.models.network import Network
from lightrft.models.policy import Policy
from lightrft.models.scorer import Scorer
from lightrft.models.source import model_folder, weights_fingerprint
from lightrft.runs import read_environment
from lightrft.training.checkpoint import list_checkpoints, read_state, read_tensors
from lightrft.training.optimizer import CRITIC, load_weights_into


def export_run(source: Path, out: Path, float32: bool = False) -> None:
    """`source` is a run folder, for its newest checkpoint, or one of its checkpoints."""
    require_unused(out)
    if not (run := run_of(source)):
        raise UserError(f"{source} is neither a run folder nor a checkpoint inside one.")
    if checkpoint := checkpoint_of(source):
        changes = {"device": "cpu"} | ({"dtype": "float32"} if float32 else {})
        family = load_family(model_of(checkpoint).model_copy(update=changes))
        network = (Scorer.load if read_environment(run)["command"] == "reward-model" else Policy)(family)
        load_checkpoint(network, checkpoint)
        export_model(network, out)
    elif (run / "model").is_dir() and not float32:
        with written_aside(out) as folder:
            shutil.copytree(run / "model", folder, dirs_exist_ok=True)
    else:
        raise UserError(f"{run} has no checkpoint. train.save_every says how often one is written.")
    say(f"Exported {checkpoint or run / 'model'} to {out}")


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
