"""`lightrft sft`, `reward-model` and `dpo`: validate the rows, then build the trainer and run it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from lightrft.commands.preflight import (
    OBJECTIVES,
    Preflight,
    revalidated,
)
from lightrft.config import Config
from lightrft.config.tools import TOOL_LIMITS
from lightrft.data.dataset import Rows
from lightrft.models.policy import Policy
from lightrft.rollout import builtin_engine
from lightrft.runs.folder import RunFolder
from lightrft.runs.identity import adopt_stored_defaults
from lightrft.training.callbacks import Callback, checked_callbacks
from lightrft.training.loop import run_training
from lightrft.training.memory import plan_run
from lightrft.training.parallel import start_ranks
from lightrft.training.stopping import exit_as_error
from lightrft.training.supervised import SupervisedTrainer
from lightrft.utils.console import warn


@exit_as_error()
def run_supervised(
    command: str,
    config: Config,
    rows: Rows | None = None,
    eval_rows: Rows | None = None,
    callbacks: Sequence[Callback] = (),
) -> Path:
    """Train on the command's objective, and return the run folder."""
    config, callbacks = revalidated(config), checked_callbacks(callbacks)
    adopt_stored_defaults(config)
    start_ranks(config)
    preflight = Preflight(command, config)
    preflight.interaction.require_prompts(command)
    dataset, eval_set = preflight.open_training(rows, eval_rows)
    preflight.score_held_out(eval_set)
    _warn_of_unread_keys(preflight)
    reports = preflight.run(dataset, eval_set)
    preflight.check_best(eval_set, bool(callbacks))
    objective, rewards = preflight.objective, preflight.rewards
    assert objective
    plan = plan_run(config, preflight.workload(reports))
    if rewards:
        rewards.set_micro_batch_tokens(plan.budgets.micro_batch_tokens)

    def make_trainer(run: RunFolder, steps: int) -> nullcontext[SupervisedTrainer]:
        learner = objective.load_learner(config, plan.budgets)
        engine = None
        if rewards and isinstance(learner.policy, Policy):
            engine = preflight.interaction.with_turns(
                builtin_engine(learner.policy, plan.engine_config), preflight.family
            )
        return nullcontext(SupervisedTrainer(objective, learner, run, dataset, eval_set, rewards, engine))

    metadata: dict[str, object] = {"command": command}
    if preflight.family.speaks:  # only the codec counts, because the others only evaluate
        metadata["speech_models"] = [preflight.speech_models[0].fingerprint]
    return run_training(config, preflight.family, dataset, metadata, plan, make_trainer, callbacks)


def _warn_of_unread_keys(preflight: Preflight) -> None:
    """One config may serve RL too, so its keys for that are no error."""
    config, command = preflight.config, preflight.command
    read = {"rollout": {"prompts"}, "eval": {"every", "patience", "best", "best_mode"}}
    sections = ["rewards", "reward_settings", "algorithm", "rollout", "eval"]
    if preflight.rewards:
        read["rollout"] |= {"samples", "kv_cache_gb", "cuda_graphs", *TOOL_LIMITS}  # the first sizes the batches
        sections = ["algorithm", "rollout"]
    changed = config.model_dump(exclude_defaults=True, exclude=read)
    keys = [f"{section}.{key}" for section in sections for key in changed.get(section, {})]
    if not preflight.rewards:
        keys += [f"the rewards of the source '{name}'" for name in config.data.rewards_by_source()]
    if unread := [key for key in keys if key not in OBJECTIVES[command].reads]:
        why = "samples only to evaluate, on the built-in engine" if preflight.rewards else "samples nothing"
        warn(f"{command} {why}, so it does not read {', '.join(unread)}.")
