"""The loop that every kind of training shares: resume, step, evaluate, log, save, export."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightrft.config import Config
from lightrft.data.dataset import Dataset
from lightrft.errors import RunError, UserError
from lightrft.models.adapter import start_fingerprint
from lightrft.models.out_of_memory import is_out_of_memory
from lightrft.models.trainable import describe_trainable
from lightrft.report.sinks import check_sinks
from lightrft.runs.checkpoint import newest_intact, step_of
from lightrft.runs.export import export_results
from lightrft.runs.folder import RunFolder
from lightrft.training.guards import Guard
from lightrft.training.learner import learning_rates
from lightrft.training.memory.plan import Plan
from lightrft.training.stopping import deferred_signals, end_by
from lightrft.training.trainer import Trainer
from lightrft.types import Metrics
from lightrft.utils import distributed
from lightrft.utils.console import log, progress

_NO_MEMORY = (
    "Out of memory. Lower train.micro_batch_tokens or rollout.kv_cache_gb, or set train.gradient_checkpointing=true, "
    "unless a warning above has tried that. train.offload=true, model.lora.rank=16, model.quantize=nf4 and, with "
    "several GPUs, train.parallel=fsdp save more. The plan counts on no other process using the device."
)
_LOST_RANK = "Another rank has ended, or took over train.timeout. The same command resumes from the last checkpoint."


def run_training(
    config: Config,
    dataset: Dataset,
    metadata: dict[str, Any],
    plan: Plan,
    make_trainer: Callable[[RunFolder, int], AbstractContextManager[Trainer]],
) -> Path:
    """Claim the run folder, resume or start, train to the last step, export, and return the folder.

    `metadata` identifies the run beside its config. `make_trainer` gets the run folder and the number of steps.
    """
    check_sinks(config)
    settings = config.train
    steps = settings.steps or math.ceil((settings.epochs or 1) * len(dataset.usable) / config.rollout.prompts)
    metadata = metadata | {
        "data_fingerprint": dataset.fingerprint,
        "model_fingerprint": start_fingerprint(config.model),
    }
    run = RunFolder(config, metadata, dataset.reader.tokenizer)
    with run.claimed(), closing(dataset):
        checkpoint = distributed.run_on_rank0(lambda: newest_intact(run.path))
        done = step_of(checkpoint) if checkpoint else 0
        if done > steps:
            raise UserError(f"{run.path} is already at step {done}, past train.steps ({steps}).")
        try:
            with make_trainer(run, steps) as trainer:  # before the resume, so that its reference is the original model
                policy = trainer.learner.policy
                log(describe_trainable(policy.family, policy.model))
                if checkpoint:
                    trainer.restore(checkpoint)
                    log(f"Resuming from step {done} of {steps}.")
                memory = plan.as_json() | {"budgets": asdict(plan.budgets)}
                distributed.run_on_rank0(lambda: run.begin(done if checkpoint else None, policy.source, memory))
                with run.reported():
                    _loop(trainer, run, done, steps)
                    export_results(policy, run.path)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise RunError("\n".join([_NO_MEMORY, str(error), plan.table(), plan.summary()])) from None
            is_collective_error = isinstance(error, torch.distributed.DistError) or "gloo" in str(error)
            if is_collective_error and distributed.world_size() > 1:
                raise RunError(f"{_LOST_RANK} {str(error).splitlines()[0]}") from None
            raise
    log(f"The model is in {run.path / 'model'}")
    return run.path


def _loop(trainer: Trainer, run: RunFolder, done: int, steps: int) -> None:
    config, learner, gradient_guard = run.config, trainer.learner, Guard()
    initial_metrics = _evaluate(trainer, 0) if done == 0 else {}
    if initial_metrics:
        run.log_metrics(0, initial_metrics)
    with deferred_signals() as signalled, progress(done, steps) as show:
        for step in range(done + 1, steps + 1):
            started = time.perf_counter()
            rates = learning_rates(config, learner.critic is not None, step, steps)
            learner.optimizer.set_learning_rates(rates)
            metrics = trainer.step(step)
            seconds = time.perf_counter() - started
            metrics |= rates | {"seconds": seconds, "tokens_per_second": metrics["tokens"] / seconds}
            show(step, _status(metrics))

            if step == steps or _due(step, config.eval.every):
                metrics |= _evaluate(trainer, step)
            run.log_metrics(step, metrics)
            trainer.check(step, metrics)
            fault = "A gradient was not finite and was skipped" if metrics["skipped_updates"] else None
            gradient_guard.observe(fault, lambda: "Lower train.lr, or look for extreme rewards.")

            if config.train.save_every:
                trainer.save_if_best(step, metrics)
            stop = signalled()
            # A resumed run always ends on a checkpoint, or an older one would be taken for the final model.
            if stop or _due(step, config.train.save_every) or (step == steps and (config.train.save_every or done)):
                run.flush_logs()
                trainer.save(step)
            if stop:
                log(f"Stopped after step {step}. The same command goes on from there.")
                end_by(stop)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _evaluate(trainer: Trainer, step: int) -> Metrics:
    metrics = trainer.evaluate(step)
    if metrics:
        shown = [
            name for name in ("success", "accuracy", "reward", "loss", "truncated") if metrics.get(name) is not None
        ]
        log(f"Evaluation at step {step}: " + "  ".join(f"{name} {metrics[name]:.3f}" for name in shown))
    return {f"eval/{name}": value for name, value in metrics.items()}


def _status(metrics: Metrics) -> str:
    """The figures of the progress line: an agent's, RL's or a supervised run's, and the speed."""
    names = next(names for names in (["success"], ["reward", "kl"], ["loss", "accuracy"]) if names[0] in metrics)
    shown = [f"{name} {metrics[name]:.3f}" for name in names if metrics.get(name) is not None]
    rate = metrics["tokens_per_second"]
    # The rate counts completion tokens only, so it says little about short answers to long prompts.
    speed = f"{rate:,.0f} tokens/s" if rate >= 10 else f"{rate:.2g} tokens/s  {metrics['seconds']:,.1f} s/step"
    return "  ".join([*shown, speed])
