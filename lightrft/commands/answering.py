"""What `eval` and `filter` share: validate the rows, then sample and score those that have no stored answer."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from lightrft.commands.inference import load_for_answers
from lightrft.commands.preflight import Preflight
from lightrft.config import Config
from lightrft.config.rollout import Sampling
from lightrft.data.check.report import ValidationReport
from lightrft.data.dataset import Dataset
from lightrft.errors import UserError
from lightrft.evaluation.blind import prompts_with
from lightrft.evaluation.corpus import Record
from lightrft.evaluation.folder import LEGACY_HASHES, EvalFolder
from lightrft.evaluation.results import add_first_ious, row_record
from lightrft.evaluation.rotations import ROTATED
from lightrft.evaluation.sampling import eval_batches, generate_and_score
from lightrft.models.checkpoints.source import model_folder, weights_fingerprint
from lightrft.models.value_model import HEAD_FILE
from lightrft.rewards.manager import RewardManager, RewardSet, RewardSpecs
from lightrft.runs.identity import hash_pieces, policy_identity, scorer_settings, weights_identity
from lightrft.runs.weights import Weights, find_weights
from lightrft.types import Completion, Group, Prompt
from lightrft.utils import distributed
from lightrft.utils.console import log, progress, warn
from lightrft.utils.files import is_locked
from lightrft.utils.user_code import file_fingerprint, names_a_file

Answers = dict[tuple[str, int], Record]  # by the variant of the row, such as blank, and its index


@dataclass
class Evaluation:
    """What is evaluated on what. All of it has been validated, and no weights are loaded yet."""

    preflight: Preflight
    weights: Weights
    rewards: RewardManager
    report: ValidationReport  # of the rows, with their data set

    @property
    def config(self) -> Config:
        """The config, whose `model` is that of `weights`."""
        return self.preflight.config


def prepare(config: Config, open_rows: Callable[[Preflight], Dataset], specs: RewardSpecs | None = None) -> Evaluation:
    """Find the weights and the rewards, and validate the rows that `open_rows` gives."""
    preflight, weights = Preflight("eval", config, specs), find_weights(config)
    preflight.config = config.model_copy(update={"model": weights.settings})  # the rewards keep the user's own
    output = Path(config.output).expanduser()
    if distributed.run_on_rank0(lambda: bool(config.rollout.url) and is_locked(output)):
        raise UserError(f"The run in {config.output} is using rollout.url's weights. Name another server, or none.")
    [report] = preflight.run(open_rows(preflight))
    assert preflight.rewards
    return Evaluation(preflight, weights, preflight.rewards, report)


def answer_rows(
    evaluation: Evaluation,
    rows: Mapping[str, Sequence[int]],
    donors: dict[int, int],
    stored: list[Record],
    folder: EvalFolder,
) -> Answers:
    """Sample and score the `rows` of each variant, unless their answers are stored. Each batch is saved."""
    config, rewards, report = evaluation.config, evaluation.rewards, evaluation.report
    answers = {(record["media"], record["row"]): record for record in stored}
    if folder.has_legacy_answers():
        answers = _scored_alike(evaluation, answers, folder)
    batches = _missing_batches(evaluation, rows, answers)
    if not batches:
        return answers
    max_tokens = report.longest
    if rows.keys() - {"intact", "blank"}:  # a row's text may meet another's media, or have other tokens in a new order
        max_tokens = min(
            2 * max_tokens - config.eval.max_new_tokens, evaluation.preflight.family.context_length or 2**31
        )
    shares = [distributed.local_share(batch) for _, batch in batches] + [[]]
    loaded = load_for_answers(evaluation.preflight, evaluation.weights, report, max_tokens, folder.path)
    with loaded as (policy, engine, check_gap), progress(0, len(batches)) as show:
        for index, (variant, batch) in enumerate(batches):
            prompts = _prompts_in(variant, report.dataset, shares[index], donors, upcoming=shares[index + 1])
            _check_lengths(prompts, max_tokens - config.eval.max_new_tokens, variant)
            groups = generate_and_score(prompts, engine, policy, rewards, config)
            if config.rollout.url:  # a training run may have sent the server other weights meanwhile
                check_gap()
            records = distributed.join_shares([row_record(group, variant, rewards) for group in groups])
            folder.append(records)
            answers |= {(variant, record["row"]): record for record in records}  # a retry replaces the first try
            show(index + 1, f"{len(batch):,} rows, {variant}")
    return answers


def _scored_alike(evaluation: Evaluation, stored: Answers, folder: EvalFolder) -> Answers:
    """Keep the answers of release 0.2 that today's rewards score as it did, so that the others are sampled again.

    It had other graders, and did not record the modules that a reward imports. A service is not asked again.
    """
    if not evaluation.report.dataset.has_prompts:  # what the model read was not stored
        warn(f"The multi-turn samples that release 0.2 stored keep its scores. For today's: {folder.remedy}")
        return stored
    rewards, family = copy(evaluation.rewards), evaluation.preflight.family
    local = {reward: weight for reward, weight in rewards.of("").weights.items() if not reward.is_service}
    rewards.sets = {"": RewardSet(local)}  # that release had no named sources

    def completion_of(sample: Record) -> Completion:
        count = sample["tokens"]  # the ids were not stored
        ids = [*family.tokenize(sample["text"]), *family.stop_ids[:1] * count][:count]
        return Completion(ids, finish_reason="length" if sample["truncated"] else "stop", text=sample["text"])

    def group_of(record: Record) -> Group:
        variant = record["media"] if record["media"].startswith(ROTATED) else "intact"
        [prompt] = _prompts_in(variant, evaluation.report.dataset, [record["row"]], {}, [])
        return Group(prompt, list(map(completion_of, record["completions"])))

    records, is_alike = distributed.local_share(list(stored.values())), []
    for batch in eval_batches(range(len(records)), evaluation.config):
        groups = [group_of(records[index]) for index in batch]
        rewards.score(groups)
        for index, group in zip(batch, groups, strict=True):
            pairs = zip(group.completions, records[index]["completions"], strict=True)
            is_alike.append(all(now.rewards.items() <= before["rewards"].items() for now, before in pairs))
            add_first_ious(records[index]["completions"], group.prompt, rewards)  # which that release did not store
    completed = zip(stored, distributed.join_shares(records), strict=True)
    return dict(compress(completed, distributed.join_shares(is_alike)))


def _missing_batches(
    evaluation: Evaluation, rows: Mapping[str, Sequence[int]], stored: Answers
) -> list[tuple[str, list[int]]]:
    """Batch the rows left to answer. One whose reward failed is tried again: its judge or service may be back."""
    done = {
        key
        for key, record in stored.items()
        if not any(None in completion["rewards"].values() for completion in record["completions"])
    }
    batches, reused = [], 0
    for variant, wanted in rows.items():
        missing = [row for row in wanted if (variant, row) not in done]
        batches += [(variant, batch) for batch in eval_batches(missing, evaluation.config)]
        reused += len(wanted) - len(missing)
    log(f"Evaluating {evaluation.weights.path}" + (f", with {reused:,} rows' answers from before." if reused else "."))
    return batches


def _prompts_in(
    variant: str, dataset: Dataset, rows: list[int], donors: dict[int, int], upcoming: list[int]
) -> list[Prompt]:
    if not variant.startswith(ROTATED):
        return prompts_with(variant, dataset, rows, donors, upcoming)
    by = int(variant.removeprefix(ROTATED))
    return [dataset.rotated(prompt, by) or prompt for prompt in dataset.prompts(rows, upcoming)]


def _check_lengths(prompts: list[Prompt], max_prompt_tokens: int, variant: str) -> None:
    for prompt in prompts:
        if len(prompt.token_ids) > max_prompt_tokens:
            raise UserError(f"When {variant}, {prompt.label} exceeds the model's context. Lower eval.max_new_tokens.")


def identity_of(evaluation: Evaluation, section: str = "eval") -> dict[str, Any]:
    """Everything that the answers and their rewards depend on. Stored answers are reused only if it is unchanged.

    `section` is where the user set the sampling.
    """
    config, report, interaction = evaluation.config, evaluation.report, evaluation.preflight.interaction
    data = report.dataset.fingerprint.encode(), report.usable.tobytes(), report.records["media"].tobytes()
    family, checkpoint = evaluation.preflight.family, evaluation.weights.checkpoint
    legacy: dict[str, Any] = {"model": weights_identity(config.model, checkpoint, sampled=True)}
    legacy["data"] = hash_pieces(data)
    legacy |= _reward_hashes(evaluation, is_legacy=True) | {"agent": interaction.eval_identity(is_legacy=True)}
    judge = config.reward_settings.judge and config.reward_settings.judge.path
    # These are left out without named sources, as in the evaluations from before there were any.
    by_source = config.data.rewards_by_source()
    sources = {name: by_source.get(name) for name in report.dataset.rows_by_source(report.dataset.usable) if name}
    speech_models = [model.fingerprint for model in evaluation.preflight.speech_models if family.speaks]
    return policy_identity(config, family.runtime, checkpoint) | {
        **({"the sources' rewards": sources} if sources else {}),
        **_reward_hashes(evaluation),
        **({"the codec and the models that listen": speech_models} if speech_models else {}),
        "data": hash_pieces([*data, report.records["question"].tobytes()]),  # that holds a video's sound too
        "train.seed": config.train.seed,
        **{f"{section}.{key}": getattr(config.eval, key) for key in Sampling.model_fields},
        "rewards": config.rewards,
        "judge": judge and weights_fingerprint(model_folder(judge, weights=True)),
        "reward model and judge settings": scorer_settings(config),
        "reward_settings": config.reward_settings.affecting_scores(),
        "agent": interaction.eval_identity(),
        LEGACY_HASHES: legacy,
    }


def _reward_hashes(evaluation: Evaluation, is_legacy: bool = False) -> dict[str, Any]:
    """The part of an identity that hashes the rewards' weights and code. `is_legacy`: as release 0.2 did."""
    config = evaluation.config
    specs = [*config.rewards, *(spec for own in config.data.rewards_by_source().values() for spec in own)]
    code_files = [Path(spec.rpartition(":")[0]).expanduser() for spec in specs if names_a_file(spec)]
    code_files += evaluation.preflight.interaction.code_files().values()
    code = [
        file.read_bytes() if is_legacy else file_fingerprint(file).encode() for file in code_files if file.is_file()
    ]
    reward_model = config.reward_settings.model and model_folder(config.reward_settings.model.path, weights=True)
    return {
        "reward model": reward_model and weights_fingerprint(reward_model, HEAD_FILE, sampled=is_legacy),
        "reward files": hash_pieces(code),
    }
