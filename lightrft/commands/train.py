"""`lightrft train`: validate the config and the rows, then build the trainer and run it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightrft.algorithms.algorithm import Algorithm, AlgorithmFn
from lightrft.commands.preflight import (
    Preflight,
    revalidated,
)
from lightrft.config import Config
from lightrft.data.dataset import Rows
from lightrft.models.checkpoints.source import model_folder, weights_fingerprint
from lightrft.models.value_model import HEAD_FILE
from lightrft.rewards.manager import RewardManager, RewardSpecs
from lightrft.runs.checkpoint import read_state
from lightrft.runs.folder import RunFolder
from lightrft.runs.identity import (
    adopt_stored_defaults,
    model_settings,
    scorer_settings,
    start_fingerprint,
    start_identity,
)
from lightrft.training.callbacks import Callback, checked_callbacks
from lightrft.training.learner import load_learner
from lightrft.training.loop import run_training
from lightrft.training.memory import plan_run
from lightrft.training.parallel import start_ranks
from lightrft.training.rl import RLTrainer
from lightrft.training.stale_rollouts import make_rollout_manager
from lightrft.training.stopping import exit_as_error
from lightrft.training.votes import add_start_votes, has_start_votes
from lightrft.utils.console import warn
from lightrft.utils.user_code import code_fingerprint


@exit_as_error()
def run_rl(
    config: Config,
    rows: Rows | None = None,
    eval_rows: Rows | None = None,
    specs: RewardSpecs | None = None,
    parts: Mapping[str, AlgorithmFn] | None = None,
    callbacks: Sequence[Callback] = (),
) -> Path:
    """Train by RL, and return the run folder. The arguments are those of `lightrft.train`."""
    config, callbacks = revalidated(config), checked_callbacks(callbacks)
    adopt_stored_defaults(config)
    start_ranks(config)
    preflight = Preflight("train", config, specs, parts)
    dataset, eval_set = preflight.open_training(rows, eval_rows)
    reports = preflight.run(dataset, eval_set)
    preflight.check_best(eval_set, bool(callbacks))
    family, interaction = preflight.family, preflight.interaction
    algorithm, rewards = preflight.algorithm, preflight.rewards
    assert algorithm and rewards
    longest = max(report.longest for report in reports)
    plan = plan_run(config, preflight.workload(reports))
    rewards.set_micro_batch_tokens(plan.budgets.micro_batch_tokens)

    @contextmanager
    def make_trainer(run: RunFolder, steps: int) -> Iterator[RLTrainer]:
        if algorithm.settings.critic.warmup_steps >= steps:
            warn(f"The critic's warm-up fills all {steps} steps, so the policy will not change.")
        # An episode also depends on its environment, and a server's samples on how somebody started it.
        samples_start = eval_set or has_start_votes(rewards, config)
        caches_start = samples_start and interaction.is_single_turn and not config.rollout.url
        identity = start_identity(config, family.runtime) if caches_start else None
        with interaction.started(family):
            refreshes = bool(algorithm.settings.kl.refresh_every)
            learner = load_learner(
                config, family, plan.budgets, algorithm.has_critic, algorithm.has_reference, refreshes
            )
            with closing(interaction.make_engine(learner.policy, plan.engine_config, longest, run.path)) as engine:
                engine.sleep()
                rollouts = make_rollout_manager(config, dataset, learner, engine, steps)
                add_start_votes(rollouts, eval_set, rewards, identity)
                trainer = interaction.trainer_class(learner, algorithm, rollouts, rewards, run, eval_set)
                trainer.start_identity = identity
                yield trainer

    metadata = _metadata(preflight, algorithm, rewards)
    return run_training(config, family, dataset, metadata, plan, make_trainer, callbacks)


def _metadata(preflight: Preflight, algorithm: Algorithm, rewards: RewardManager) -> dict[str, Any]:
    """What identifies the run beside its config, its model and its rows."""
    config, interaction, teacher = preflight.config, preflight.interaction, preflight.teacher
    weights = rewards.weights_by_source()
    metadata: dict[str, Any] = {"command": "train", "rewards": weights[""], "preset": asdict(algorithm.preset)}
    # Those of a held-out set may change at a resume, like all of data.eval.
    if trained := {name: own for name, own in weights.items() if name and not name.startswith("data.eval.")}:
        metadata["source_rewards"] = trained
    code = {f"the reward '{name}'": fingerprint for name, fingerprint in rewards.fingerprints().items()}
    code |= {f"the algorithm's {role}": code_fingerprint(part) for role, part in algorithm.custom_parts.items()}
    metadata |= interaction.run_identity()
    code |= interaction.code_fingerprints()
    settings, sampled = config.reward_settings, config.is_legacy_run
    if settings.model:
        folder = model_folder(settings.model.path, weights=True)
        metadata["reward_model"] = weights_fingerprint(folder, HEAD_FILE, sampled=sampled)
    if settings.judge and settings.judge.path:
        metadata["judge"] = weights_fingerprint(model_folder(settings.judge.path, weights=True))
    if preflight.family.speaks:
        metadata["speech_models"] = [model.fingerprint for model in preflight.speech_models]
    elif rewards.speech_models:
        metadata["ctc"] = rewards.speech_models[0].fingerprint
    if teacher:
        trained = read_state(teacher.weights.checkpoint)["crc32"] if teacher.weights.checkpoint else {}
        checksums = [f"{checksum:08x}" for name, checksum in trained.items() if name.startswith("weights")]
        metadata["teacher"] = "-".join([start_fingerprint(teacher.weights.settings, sampled), *checksums])
        metadata["teacher_settings"] = model_settings(teacher.weights.settings)
    return metadata | {"code": code, "scorer_settings": scorer_settings(config)}
