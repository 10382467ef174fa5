"""`lightrft eval`. It lies above `training`, because it reads checkpoints and makes the same checks."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightrft.agents.episodes import open_engine, open_player
from lightrft.commands.preflight import open_family, open_held_out, validate_for_rewards
from lightrft.config import Config
from lightrft.config.agent import AgentConfig
from lightrft.config.rollout import Sampling
from lightrft.data.check.report import ValidationReport, accept
from lightrft.data.check.validate import columns_of
from lightrft.data.dataset import Dataset, Rows, source_names
from lightrft.errors import RunError, UserError, suggestion
from lightrft.evaluation.benchmarks import plain_columns, with_prediction
from lightrft.evaluation.blind import STATES, choose_donors, media_keys, prompts_with
from lightrft.evaluation.folder import EvalFolder
from lightrft.evaluation.results import record_of, results_of, show_results
from lightrft.evaluation.sampling import answer, batches_of
from lightrft.models.adapter import adapter_folder
from lightrft.models.families.base import Family
from lightrft.models.hardware import choose_hardware
from lightrft.models.policy import Policy
from lightrft.models.scorer import HEAD_FILE
from lightrft.models.source import model_folder, weights_fingerprint
from lightrft.rewards.scoring import Rewards, RewardSpecs
from lightrft.rollout import Engine
from lightrft.rollout.gap import PROBE_TOKENS, gap_bound, logprob_gap
from lightrft.rollout.support import check_engine
from lightrft.runs.weights import Weights, find_weights, load_checkpoint
from lightrft.training.memory import plan_evaluation
from lightrft.types import Prompt
from lightrft.utils import distributed
from lightrft.utils.console import log, progress
from lightrft.utils.files import is_locked
from lightrft.utils.user_code import names_a_file


def run_eval(
    config: Config, blind: bool, by: list[str], given_rows: Rows | None = None, specs: RewardSpecs | None = None
) -> dict[str, Any]:
    _start_ranks(config)
    if blind and config.agent:
        raise UserError("--blind changes the media of rows, and an agent's come from its environment.")
    rewards = Rewards(config.rewards if specs is None else specs, config)
    graded = next((reward for reward in rewards.weights if reward.parse), None)
    weights = find_weights(config)
    config = config.model_copy(update={"model": weights.settings})
    family = open_family(config)
    is_live = distributed.run_on_rank0(lambda: bool(config.rollout.url) and is_locked(Path(config.output).expanduser()))
    if is_live:
        raise UserError(f"The run in {config.output} is using rollout.url's weights. Name another server, or none.")
    found = _checked_rows(config, family, rewards, by)
    dataset, rows, longest = found.dataset, list(found.dataset.usable), found.longest
    states: tuple[str, ...] = STATES if blind else STATES[:1]
    donors = choose_donors(media_keys(found), config.train.seed, dataset.name) if blind else {}
    if blind:  # one row's text may meet another's media
        longest = min(2 * longest - config.eval.max_new_tokens, family.context_length or 2**31)

    folder = EvalFolder(_place(config, weights), _identity(config, weights, found))
    with folder.claimed() as records:
        done = {(record["media"], record["row"]) for record in records if not _has_failure(record)}
        left = {state: [row for row in rows if (state, row) not in done] for state in states}
        work = [(state, batch) for state in states for batch in batches_of(left[state], config)]
        kept = len(states) * len(rows) - sum(map(len, left.values()))
        log(f"Evaluating {weights.path}" + (f", with {kept:,} rows' answers from before." if kept else "."))
        if work:
            planned = plan_evaluation(config, family, found).engine_config
            started = _started(planned, weights, family, dataset, longest, folder.path)
            with started as (policy, engine, require_agreement), progress(0, len(work)) as show:
                for step, (state, batch) in enumerate(work, 1):
                    upcoming = [row for _, later in work[step : step + 1] for row in distributed.local_share(later)]
                    prompts = prompts_with(state, dataset, distributed.local_share(batch), donors, upcoming)
                    _require_room(prompts, longest - config.eval.max_new_tokens)
                    groups = answer(prompts, engine, policy, rewards, config)
                    if config.rollout.url:  # a training run may have sent the server its own weights meanwhile
                        require_agreement()
                    folder.append(
                        new := distributed.join_shares([record_of(group, state, graded, rewards) for group in groups])
                    )
                    records += new
                    show(step, f"{len(batch):,} rows, media {state}")

        answers = {(record["media"], record["row"]): record for record in records}
        fields = [plain_columns(dataset.row(row).fields) for row in rows]
        states = tuple(state for state in STATES if all((state, row) in answers for row in rows))
        results = {state: results_of([answers[state, row] for row in rows], fields, by, graded) for state in states}
        predictions = [answers["intact", row]["prediction"] for row in rows]
        folder.write("predictions.json", list(map(with_prediction, fields, predictions)))
        facts = {"model": str(weights.path), "data": dataset.name, "skipped_rows": len(found.problems)}
        folder.write("results.json", facts | results)
    show_results(results)
    log(f"\nIntervals are 95%. The results, answers and predictions are in {folder.path}")
    return facts | results


def _has_failure(record: dict[str, Any]) -> bool:
    """Such a row is tried again: its judge or service may be back."""
    return any(None in completion["rewards"].values() for completion in record["completions"])


def _start_ranks(config: Config) -> None:
    """Whatever `train.parallel` says: each rank holds a whole model."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if config.rollout.tensor_parallel > 1 and not config.rollout.url:
        raise UserError("Each rank's engine has one GPU. For rollout.tensor_parallel, evaluate without torchrun.")
    distributed.start(choose_hardware(config.model)[0], config.train.timeout)


def _checked_rows(config: Config, family: Family, rewards: Rewards, by: list[str]) -> ValidationReport:
    if config.data.eval is None:
        raise UserError("lightrft eval needs data.eval, the rows to evaluate on.")
    if config.data.split and config.data.train is None:
        raise UserError(f"data.split is for data.train. To evaluate on it, write data.eval=SOURCE#{config.data.split}.")
    dataset = open_held_out(config, family)
    if unknown := [column for column in by if column not in columns_of(dataset)]:
        raise UserError(f"{dataset.name} has no column '{unknown[0]}'. {suggestion(unknown[0], columns_of(dataset))}")
    check_engine(config, family)
    [found] = validate_for_rewards(config, family, rewards, config.eval, dataset, None)
    accept(found)
    return found


def _place(config: Config, weights: Weights) -> Path:
    """A folder of its own, which no training run reads or writes."""
    data = "+".join(Path(name).stem for name in source_names(config.data.eval, config.data))
    name = re.sub(r"[^\w.+-]+", "-", f"{weights.path.resolve().name}_{data}")
    return Path(config.output).expanduser() / "evaluations" / name[:120]


def _identity(config: Config, weights: Weights, found: ValidationReport) -> dict[str, Any]:
    base = model_folder(config.model.path, weights=True)
    # A checkpoint's state.json has its tensors' checksums.
    tuning = [weights.checkpoint / "state.json"] if weights.checkpoint else []
    if config.model.adapter:
        tuning += adapter_folder(config.model.adapter).glob("adapter_*.*")
    files = sorted([*base.glob("*.json"), *base.glob("*.jinja"), *tuning])
    specs = [*config.rewards, *([config.agent.environment] if config.agent else [])]
    sources = [Path(spec.rpartition(":")[0]).expanduser() for spec in specs if names_a_file(spec)]
    judge = config.reward_settings.model
    services = {name: {"timeout", "retries", "concurrency", "key_variable"} for name, _ in config.reward_settings}
    return {
        "model": _digest([weights_fingerprint(base).encode(), *map(Path.read_bytes, files)]),
        "model.dtype": str(choose_hardware(config.model)[1]),
        "model.quantize": config.model.quantize,
        "model.processor": config.model.processor,
        "data": _digest([found.dataset.fingerprint.encode(), found.usable.tobytes(), found.records["media"].tobytes()]),
        "rollout.engine": config.rollout.engine,
        "train.seed": config.train.seed,
        **{f"eval.{key}": getattr(config.eval, key) for key in Sampling.model_fields},
        "rewards": config.rewards,
        "reward model": judge and weights_fingerprint(model_folder(judge.path, weights=True), HEAD_FILE),
        "reward files": _digest(own.read_bytes() for own in sources if own.is_file()),
        "reward_settings": config.reward_settings.model_dump(mode="json", exclude=services, exclude_none=True),
        "agent": config.agent and _agent_identity(config, config.agent),
    }


def _agent_identity(config: Config, agent: AgentConfig) -> dict[str, Any]:
    """The data's fingerprint holds a task, and nothing of how its states are made."""
    states = config.data.model_dump(include={"system", "max_prompt_tokens", "crop_audio", "video"})
    played = agent.model_dump(include={"options", "max_turns", "history", "success"})
    return {"class": agent.environment.rpartition(":")[2]} | played | states


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(own).digest() for own in pieces)).hexdigest()[:16]


@contextmanager
def _started(
    config: Config, weights: Weights, family: Family, dataset: Dataset, longest: int, folder: Path
) -> Iterator[tuple[Policy, Engine, Callable[[], None]]]:
    with open_player(config, family) as player, torch.no_grad():
        prompts, most = map(dataset.prompt, dataset.usable), config.eval.max_new_tokens
        states = (own for task in prompts for own in player.first_states([task], most)) if player else prompts
        if not (prompt := next((own for own in states if isinstance(own, Prompt)), None)):
            raise UserError(f"No task of {dataset.name} starts. `lightrft check` says why.")
        policy = Policy(family)
        if weights.checkpoint:
            load_checkpoint(policy, weights.checkpoint)
        with open_engine(policy, config, longest, folder, player) as engine:
            if weights.checkpoint or config.model.adapter or config.rollout.url:
                engine.sync()
            if engine.has_own_weights:
                _require_agreement(policy, engine, prompt, config)
            yield policy, engine, partial(_require_agreement, policy, engine, prompt, config)


def _require_agreement(policy: Policy, engine: Engine, prompt: Prompt, config: Config) -> None:
    """Or an engine that passed over the weights that it was sent would score another model."""
    short = Sampling(samples=8, max_new_tokens=min(PROBE_TOKENS, config.eval.max_new_tokens), temperature=1.0)
    groups = engine.sample([prompt], [0], short)
    gap, bound = logprob_gap(groups, lambda: policy(groups).logprobs), gap_bound(config, policy.dtype)
    if not gap <= bound:
        raise RunError(
            f"The engine's log-probs differ from the model's by {gap:.3g}, over the bound of {bound:g}, so it samples "
            "another model. Try rollout.engine=builtin, or raise rollout.max_logprob_gap if the gap is expected."
        )


def _require_room(prompts: list[Prompt], room: int) -> None:
    if long := [prompt.id for prompt in prompts if len(prompt.token_ids) > room]:
        raise UserError(
            f"With another row's media, row {long[0]} passes the model's context. Lower eval.max_new_tokens."
        )
