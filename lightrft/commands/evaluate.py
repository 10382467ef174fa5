"""`lightrft eval` and `lightrft.evaluate`: validate the rows, answer those with no stored answer, write the results."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightrft.agents.episodes import Player, open_engine, open_player
from lightrft.agents.tasks import Tasks
from lightrft.commands.preflight import open_family, open_held_out, revalidated, validate_for_rewards
from lightrft.config import Config
from lightrft.config.agent import AgentConfig
from lightrft.config.rollout import Sampling
from lightrft.data.check.report import ValidationReport, accept
from lightrft.data.check.validate import columns_of
from lightrft.data.dataset import Dataset, Rows, source_names
from lightrft.errors import RunError, UserError, suggestion
from lightrft.evaluation.benchmarks import json_columns, with_prediction
from lightrft.evaluation.blind import STATES, choose_donors, media_keys, prompts_with
from lightrft.evaluation.folder import EvalFolder, named_folder, new_folder
from lightrft.evaluation.results import Record, compute_results, row_record, show_results
from lightrft.evaluation.sampling import eval_batches, generate_and_score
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


@dataclass
class _Evaluation:
    """What is evaluated on what. All of it has been validated, and no weights are loaded yet."""

    config: Config  # its `model` is that of `weights`
    weights: Weights
    family: Family
    rewards: Rewards
    report: ValidationReport  # of the rows, with their data set


def run_eval(
    config: Config, blind: bool, by: list[str], rows: Rows | None = None, specs: RewardSpecs | None = None
) -> dict[str, Any]:
    """Evaluate `model.path` and return results.json's content. `rows` and `specs` replace `data.eval` and `rewards`."""
    config = revalidated(config)
    _start_ranks(config)
    if blind and config.agent:
        raise UserError("--blind changes the media of rows, and an agent's media comes from its environment.")
    evaluation = _prepare(config, by, rows, specs)
    report = evaluation.report
    donors = choose_donors(media_keys(report), config.train.seed, report.dataset.name) if blind else {}
    folder = _choose_folder(evaluation, resumes=rows is None and specs is None)
    with folder.claimed() as stored, closing(report.dataset):
        answered = _answer_missing(evaluation, STATES if blind else STATES[:1], donors, stored, folder)
        results = _write_results(evaluation, stored + answered, by, folder)
    show_results({state: results[state] for state in STATES if state in results})
    log(f"\nIntervals are 95%. The results, answers and predictions are in {folder.path}")
    return results


def _start_ranks(config: Config) -> None:
    """Join torchrun's processes. Each rank holds a full model, whatever `train.parallel` says."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if config.rollout.tensor_parallel > 1 and not config.rollout.url:
        raise UserError("Each rank's engine has one GPU. For rollout.tensor_parallel, evaluate without torchrun.")
    distributed.start(choose_hardware(config.model)[0], config.train.timeout)


def _prepare(config: Config, by: list[str], rows: Rows | None, specs: RewardSpecs | None) -> _Evaluation:
    """Find the weights and the rewards, and validate the rows."""
    rewards = Rewards(config.rewards if specs is None else specs, config)
    weights = find_weights(config)
    config = config.model_copy(update={"model": weights.settings})
    family = open_family(config)
    output = Path(config.output).expanduser()
    if distributed.run_on_rank0(lambda: bool(config.rollout.url) and is_locked(output)):
        raise UserError(f"The run in {config.output} is using rollout.url's weights. Name another server, or none.")
    dataset = _open_dataset(config, family, rows)
    columns = columns_of(dataset)
    if unknown := [column for column in by if column not in columns]:
        raise UserError(f"{dataset.name} has no column '{unknown[0]}'. {suggestion(unknown[0], columns)}")
    check_engine(config, family)
    [report] = validate_for_rewards(config, family, rewards, config.eval, dataset, None)
    accept(report)
    return _Evaluation(config, weights, family, rewards, report)


def _open_dataset(config: Config, family: Family, rows: Rows | None) -> Dataset:
    if rows is None and config.data.eval is None:
        raise UserError("lightrft eval needs data.eval, the rows to evaluate on.")
    if config.data.split and config.data.train is None:
        raise UserError(f"data.split is for data.train. To evaluate on it, write data.eval=SOURCE#{config.data.split}.")
    if rows is None:
        return open_held_out(config, family)
    return (Tasks if config.agent else Dataset)(rows, "dataset", config.data, family, held_out=True)


def _choose_folder(evaluation: _Evaluation, resumes: bool) -> EvalFolder:
    """Rows and rewards from Python get a new folder, because no fingerprint sees every change in an object."""
    config, identity = evaluation.config, _identity(evaluation)
    parent = Path(config.output).expanduser() / "evaluations"
    if resumes:
        sources = source_names(config.data.eval, config.data)
        return EvalFolder(named_folder(parent, evaluation.weights.path, sources), identity)
    identity["rewards"] = {reward.name: float(weight) for reward, weight in evaluation.rewards.weights.items()}
    del identity["reward files"]  # the config's, which may not be these rewards'
    return EvalFolder(new_folder(parent), identity)


def _answer_missing(
    evaluation: _Evaluation, states: tuple[str, ...], donors: dict[int, int], stored: list[Record], folder: EvalFolder
) -> list[Record]:
    """Sample and score each row in each state of its media, unless its answer is stored. Each batch is saved."""
    config, rewards, dataset = evaluation.config, evaluation.rewards, evaluation.report.dataset
    batches = _missing_batches(evaluation, states, stored)
    if not batches:
        return []
    max_tokens = evaluation.report.longest
    if donors:  # one row's text may meet another's media
        max_tokens = min(2 * max_tokens - config.eval.max_new_tokens, evaluation.family.context_length or 2**31)
    records = []
    shares = [distributed.local_share(batch) for _, batch in batches] + [[]]
    with _load(evaluation, max_tokens, folder.path) as (policy, engine, check_gap), progress(0, len(batches)) as show:
        for index, (state, batch) in enumerate(batches):
            prompts = prompts_with(state, dataset, shares[index], donors, upcoming=shares[index + 1])
            _check_lengths(prompts, max_tokens - config.eval.max_new_tokens)
            groups = generate_and_score(prompts, engine, policy, rewards, config)
            if config.rollout.url:  # a training run may have sent the server other weights meanwhile
                check_gap()
            batch_records = distributed.join_shares([row_record(group, state, rewards) for group in groups])
            folder.append(batch_records)
            records += batch_records
            show(index + 1, f"{len(batch):,} rows, media {state}")
    return records


def _missing_batches(
    evaluation: _Evaluation, states: tuple[str, ...], stored: list[Record]
) -> list[tuple[str, list[int]]]:
    """Batch the rows left to answer. One whose reward failed is tried again: its judge or service may be back."""
    done = {
        (record["media"], record["row"])
        for record in stored
        if not any(None in completion["rewards"].values() for completion in record["completions"])
    }
    rows, batches, reused = evaluation.report.dataset.usable, [], 0
    for state in states:
        missing = [row for row in rows if (state, row) not in done]
        batches += [(state, batch) for batch in eval_batches(missing, evaluation.config)]
        reused += len(rows) - len(missing)
    log(f"Evaluating {evaluation.weights.path}" + (f", with {reused:,} rows' answers from before." if reused else "."))
    return batches


def _write_results(evaluation: _Evaluation, records: list[Record], by: list[str], folder: EvalFolder) -> dict[str, Any]:
    """Write predictions.json, and results.json with each state of the media in which every row is answered."""
    dataset = evaluation.report.dataset
    answers = {(record["media"], record["row"]): record for record in records}  # a retry replaces the first try
    columns = [json_columns(dataset.row(row).fields) for row in dataset.usable]
    results: dict[str, Any] = {
        "model": str(evaluation.weights.path),
        "data": dataset.name,
        "skipped_rows": len(evaluation.report.problems),
    }
    for state in STATES:
        if all((state, row) in answers for row in dataset.usable):
            state_records = [answers[state, row] for row in dataset.usable]
            results[state] = compute_results(state_records, columns, by, evaluation.rewards)
    predictions = [answers["intact", row]["prediction"] for row in dataset.usable]
    folder.write("predictions.json", list(map(with_prediction, columns, predictions)))
    folder.write("results.json", results)
    return results


def _identity(evaluation: _Evaluation) -> dict[str, Any]:
    """Everything that the answers and their rewards depend on. Stored answers are reused only if it is unchanged."""
    config, checkpoint, report = evaluation.config, evaluation.weights.checkpoint, evaluation.report
    base = model_folder(config.model.path, weights=True)
    model_files = [*base.glob("*.json"), *base.glob("*.jinja")]
    if checkpoint:
        model_files.append(checkpoint / "state.json")  # it has the tensors' checksums
    if config.model.adapter:
        model_files += adapter_folder(config.model.adapter).glob("adapter_*.*")
    specs = [*config.rewards, *([config.agent.environment] if config.agent else [])]
    code_files = [Path(spec.rpartition(":")[0]).expanduser() for spec in specs if names_a_file(spec)]
    reward_model = config.reward_settings.model
    transport = {name: {"timeout", "retries", "concurrency", "key_variable"} for name, _ in config.reward_settings}
    data = report.dataset.fingerprint.encode(), report.usable.tobytes(), report.records["media"].tobytes()
    return {
        "model": _digest([weights_fingerprint(base).encode(), *map(Path.read_bytes, sorted(model_files))]),
        "model.dtype": str(choose_hardware(config.model)[1]),
        "model.quantize": config.model.quantize,
        "model.processor": config.model.processor,
        "data": _digest(data),
        "rollout.engine": config.rollout.engine,
        "train.seed": config.train.seed,
        **{f"eval.{key}": getattr(config.eval, key) for key in Sampling.model_fields},
        "rewards": config.rewards,
        "reward model": reward_model and weights_fingerprint(model_folder(reward_model.path, weights=True), HEAD_FILE),
        "reward files": _digest(file.read_bytes() for file in code_files if file.is_file()),
        "reward_settings": config.reward_settings.model_dump(mode="json", exclude=transport, exclude_none=True),
        "agent": config.agent and _agent_identity(config, config.agent),
    }


def _agent_identity(config: Config, agent: AgentConfig) -> dict[str, Any]:
    """The settings that shape an episode. The data's fingerprint covers only the tasks."""
    data_settings = config.data.model_dump(include={"system", "max_prompt_tokens", "crop_audio", "video"})
    agent_settings = agent.model_dump(include={"options", "max_turns", "history", "success"})
    return {"class": agent.environment.rpartition(":")[2]} | agent_settings | data_settings


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).hexdigest()[:16]


@contextmanager
def _load(evaluation: _Evaluation, max_tokens: int, logs: Path) -> Iterator[tuple[Policy, Engine, Callable[[], None]]]:
    """Load the policy and start the engine. Also yields a function that checks the log-prob gap between them."""
    family, checkpoint = evaluation.family, evaluation.weights.checkpoint
    config = plan_evaluation(evaluation.config, family, evaluation.report).engine_config
    with open_player(config, family) as player, torch.no_grad():
        probe = _probe_prompt(evaluation.report.dataset, player, config.eval.max_new_tokens)
        policy = Policy(family)
        if checkpoint:
            load_checkpoint(policy, checkpoint)
        with open_engine(policy, config, max_tokens, logs, player) as engine:
            if checkpoint or config.model.adapter or config.rollout.url:
                engine.sync()
            check_gap = partial(_check_gap, policy, engine, probe, config)
            if engine.has_own_weights:
                check_gap()
            yield policy, engine, check_gap


def _probe_prompt(dataset: Dataset, player: Player | None, max_new_tokens: int) -> Prompt:
    """The first row's prompt. For an agent, the first state of the first task that starts."""
    for prompt in map(dataset.prompt, dataset.usable):
        state = player.first_states([prompt], max_new_tokens)[0] if player else prompt
        if isinstance(state, Prompt):
            return state
    raise UserError(f"No task of {dataset.name} starts. `lightrft check` says why.")


def _check_gap(policy: Policy, engine: Engine, prompt: Prompt, config: Config) -> None:
    """Compare log-probs on a short sample. An engine that ignored the weights it was sent would score another model."""
    short = Sampling(samples=8, max_new_tokens=min(PROBE_TOKENS, config.eval.max_new_tokens), temperature=1.0)
    groups = engine.sample([prompt], [0], short)
    gap, bound = logprob_gap(groups, lambda: policy(groups).logprobs), gap_bound(config, policy.dtype)
    if not gap <= bound:
        raise RunError(
            f"The engine's log-probs differ from the model's by {gap:.3g}, over the bound of {bound:g}, so it samples "
            "another model. Try rollout.engine=builtin, or raise rollout.max_logprob_gap if the gap is expected."
        )


def _check_lengths(prompts: list[Prompt], max_prompt_tokens: int) -> None:
    for prompt in prompts:
        if len(prompt.token_ids) > max_prompt_tokens:
            raise UserError(
                f"With another row's media, row {prompt.id} exceeds the model's context. Lower eval.max_new_tokens."
            )
