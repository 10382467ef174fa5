"""`lightrft export`: a model from a run's checkpoint, whether or not the run has finished."""

import shutil
from pathlib import Path

from lightrft.console import say
from lightrft.errors import UserError
from lightrft.folders import require_unused, written_aside
from lightrft.models.export import export_model
from lightrft.models.families import load_family
from lightrft.models.policy import Policy
from lightrft.models.scorer import Scorer
from lightrft.runs import read_environment
from lightrft.training.stored_weights import checkpoint_of, load_checkpoint, model_of, run_of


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
