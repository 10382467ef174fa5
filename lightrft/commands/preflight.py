"""The preflight of every command: validate a config and its rows, before any weights load."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from lightrft.agents.interaction import AgentInteraction
from lightrft.agents.tools.interaction import ToolInteraction
from lightrft.algorithms.algorithm import Algorithm, AlgorithmFn
from lightrft.commands.speaking import check_speaking, set_token_limits
from lightrft.config import Config
from lightrft.config.data import VideoConfig
from lightrft.config.rollout import EvalConfig
from lightrft.config.section import refuse_masks, validate
from lightrft.config.tools import TOOL_LIMITS
from lightrft.data.check.report import ValidationReport, accept
from lightrft.data.check.validate import check_columns, columns_of, name_of_source, validate_rows
from lightrft.data.dataset import Dataset, Rows
from lightrft.data.named import source_names
from lightrft.data.sources.catalog import has_splits
from lightrft.errors import UserError, require_extra
from lightrft.evaluation.sampling import metric_names
from lightrft.models.audio_model import AudioModel
from lightrft.models.checkpoints.source import export_metadata, model_folder
from lightrft.models.families import load_family
from lightrft.models.families.base import Family
from lightrft.models.families.text_to_speech import TextToSpeech
from lightrft.models.lora.adapter import check_adapter
from lightrft.models.lora.base_model import base_of
from lightrft.models.runtime import Runtime
from lightrft.rewards.manager import RewardManager, RewardSpecs
from lightrft.rewards.mix import check_mix, check_sources
from lightrft.rewards.trial import check_user_rewards, clip_limit, transcript_limit
from lightrft.rollout.support import check_engine, check_prompt
from lightrft.runs.weights import run_of
from lightrft.training.best import require_logged
from lightrft.training.dpo import DPOObjective
from lightrft.training.experience import check_reference_cache
from lightrft.training.interaction import Interaction
from lightrft.training.memory import workload_of
from lightrft.training.memory.workload import Workload
from lightrft.training.preferences import PreferenceObjective
from lightrft.training.sft import SFTObjective
from lightrft.training.supervised import Objective
from lightrft.training.teacher import Teacher, check_distillation, open_teacher
from lightrft.training.votes import has_start_votes
from lightrft.types import Prompt
from lightrft.utils.cache import stamp
from lightrft.utils.console import log
from lightrft.utils.run_files import read_environment

_WEIGHTS = (".safetensors", ".pt")
OBJECTIVES = {objective.command: objective for objective in (SFTObjective, PreferenceObjective, DPOObjective)}


def interaction_of(config: Config) -> Interaction:
    """Choose how rows become samples. Nothing else outside `agents/` asks whether there are episodes."""
    if config.has_tools:
        return ToolInteraction(config)
    # Tools may be given in Python after the config has loaded, so it cannot tell this by itself.
    if idle := [key for key in TOOL_LIMITS if not config.rollout.is_default(key)]:
        raise UserError(f"rollout.{idle[0]} has no effect without tools or environment_factory.")
    return AgentInteraction(config, config.agent) if config.agent else Interaction()


class Preflight:
    """Builds the parts of a command that need no weights, opens its rows, and validates the one against the other."""

    def __init__(
        self,
        command: str,
        config: Config,
        specs: RewardSpecs | None = None,
        parts: Mapping[str, AlgorithmFn] | None = None,
    ) -> None:
        """`command` is train, one of `OBJECTIVES`, eval (which samples and scores) or predict (which only samples).

        `specs` and `parts` replace the config's rewards and parts of its algorithm.
        """
        self.command, self.config, self.interaction = command, config, interaction_of(config)
        # Those of a config may be for its training rows, when only its held-out rows are scored.
        self.has_own_specs = bool(specs or (command == "train" and config.rewards))
        self.algorithm: Algorithm | None = None
        self.rewards: RewardManager | None = None
        if command == "train":
            is_float32 = Runtime.from_settings(config.model).dtype == torch.float32
            self.algorithm = Algorithm(config, parts, is_float32, self.interaction.success_threshold)
        if command in ("train", "eval"):
            self.rewards = self.interaction.make_rewards(config.rewards if specs is None else specs, config)
        if self.algorithm and self.rewards:
            weights = [weight for own in self.rewards.sets.values() for weight in own.weights.values()]
            check_distillation(config, self.algorithm, weights)
            self.interaction.check_training()
            if not (self.rewards.has_label_free or config.rollout.is_default("max_same_answers")):
                raise UserError("rollout.max_same_answers has no effect without the reward consensus or ctc.")

    @cached_property
    def family(self) -> Family:
        """The model's family. It is loaded at its first use, so that the errors that need no download come first."""
        return open_family(self.config)

    @cached_property
    def teacher(self) -> Teacher | None:
        """The teacher, if the command distils one."""
        return open_teacher(self.config, self.family) if self.algorithm and not self.family.speaks else None

    @cached_property
    def objective(self) -> Objective | None:
        """The objective, if the command trains on given replies."""
        return OBJECTIVES[self.command](self.family) if self.command in OBJECTIVES else None

    @property
    def speech_models(self) -> list[AudioModel]:
        """The codec, if the model speaks, and then the rewards' models that listen."""
        codec = [self.family.codec] if isinstance(self.family, TextToSpeech) else []
        return [*codec, *(self.rewards.speech_models if self.rewards else ())]

    def open(self, source: Any, name: str, held_out: bool = False) -> Dataset:
        """Open a data set. Its rows are not yet validated."""
        dataset = self.interaction.open_dataset(source, name, self.config, self.family, held_out)
        # A held-out loss needs a clip that fits one window. A run of release 0.2 goes on skipping the others.
        dataset.allows_long = self.family.has_timestamps and not (self.objective or self.config.is_legacy_run)
        return dataset

    def open_held_out(self) -> Dataset:
        """Open `data.eval`, or else the share of `data.train` that is held out."""
        if self.config.data.eval is None:
            return self.open(self.config.data.train, "data.train").held_out_share()
        return self.open(self.config.data.eval, "data.eval", held_out=True)

    def open_training(self, rows: Rows | None = None, eval_rows: Rows | None = None) -> tuple[Dataset, Dataset | None]:
        """Open the training set and the held-out one. The arguments replace `data.train` and `data.eval`."""
        data = self.config.data
        source = data.train if rows is None else rows
        eval_source = data.eval if eval_rows is None else eval_rows
        if source is None:
            raise UserError("The config key 'data.train' is required.")
        if data.eval_share and eval_source is not None:
            raise UserError("data.eval_share and data.eval both give the held-out rows. Remove one.")
        has_held_out = eval_source is not None or data.eval_share
        if not has_held_out and self.config.eval != EvalConfig() and not {"eval", "eval_share"} & data.model_fields_set:
            raise UserError("The eval settings have no effect without data.eval. Set it to a file, or remove them.")
        if not has_held_out and data.eval_augment and not {"eval", "eval_share"} & data.model_fields_set:
            raise UserError("data.eval_augment has no effect without data.eval or data.eval_share.")
        train_names, eval_names = source_names(source, data), source_names(eval_source, data)
        without_splits = [name.partition("#")[0] for name in train_names + eval_names]
        for key, names in (("split", train_names), ("subset", without_splits)):
            if getattr(data, key) and not any(map(has_splits, names)):
                raise UserError(
                    f"data.{key} has no effect, because it applies to no folder or hub data set. Remove it."
                )
        eval_set = None if eval_source is None else self.open(eval_source, "eval_dataset", held_out=True)
        dataset = self.open(source, "dataset")
        if eval_set and eval_names and not data.allow_overlap:
            _require_separate_split(dataset, eval_set)
        eval_set = dataset.held_out_share() if data.eval_share else eval_set
        check_sources([dataset, eval_set] if eval_set else [dataset])
        self._fit_limit(dataset, transcript_limit, "transcript")
        return dataset, eval_set

    def score_held_out(self, eval_set: Dataset | None) -> None:
        """For sft and dpo: load the rewards, if there are any and held-out rows to sample replies for."""
        has_rewards = self.config.rewards or self.config.data.rewards_by_source()
        if eval_set and has_rewards and OBJECTIVES[self.command].can_sample and not self.config.is_legacy_run:
            with self._saying_what_rewards_are_for():
                self.rewards = self.interaction.make_rewards(self.config.rewards, self.config)

    @contextmanager
    def _saying_what_rewards_are_for(self) -> Iterator[None]:
        """sft and dpo can do without a reward that does not work yet, such as a reward model that is trained later."""
        try:
            yield
        except UserError as error:
            if not self.objective:
                raise
            why = f"{self.command} uses the rewards only to score the held-out rows. For the loss alone, remove them"
            raise UserError(f"{error} {why}, as with rewards={{}}.") from None

    def _fit_limit(self, dataset: Dataset, choose: Callable[..., int | None], basis: str) -> None:
        """Choose a Whisper's `rollout.max_new_tokens` if it is left unset. Only a loop is longer than a transcript."""
        config, algorithm = self.config, self.algorithm
        is_fixed = "max_new_tokens" in config.rollout.model_fields_set or config.algorithm.overlong.buffer
        if is_fixed or config.is_legacy_run or not (algorithm and self.rewards and self.family.is_encoder_decoder):
            return
        if limit := choose(self.rewards, dataset, self.family):
            config.rollout.max_new_tokens = algorithm.max_new_tokens = limit
            self.family.use_run_settings(config)
            log(f"rollout.max_new_tokens is {limit}, from the longest {basis}.")

    def run(self, dataset: Dataset, eval_set: Dataset | None = None) -> list[ValidationReport]:
        """Make every check, and raise at the first problem. With `data.skip_bad_rows`, bad rows are left out."""
        self.check_settings()
        reports = self.validate(dataset, eval_set)
        accept(*reports)
        self._fit_limit(dataset, clip_limit, "clip")
        self.check_training_set(dataset)
        return reports

    def check_settings(self) -> None:
        """Refuse a teacher, an engine or a reference cache that does not work with this model."""
        _ = self.teacher  # opening it checks it
        if self.command not in OBJECTIVES:
            check_engine(self.config, self.family)
        if self.command in ("train", "dpo"):
            check_reference_cache(self.config, self.algorithm, self.family)

    def validate(self, dataset: Dataset, eval_set: Dataset | None = None) -> list[ValidationReport]:
        """Read every row. Each report lists the rows that the model, engine, rewards or teacher cannot take."""
        check_speaking(self.command, self.config, self.family, self.rewards)
        if isinstance(self.family, TextToSpeech):
            set_token_limits(self.config, self.family)
            if self.algorithm:
                self.algorithm.max_new_tokens = self.config.rollout.max_new_tokens
        rewards = [*self.config.rewards, *(reward.name for reward in (self.rewards.functions if self.rewards else ()))]
        rewards += [name for own in self.config.data.rewards_by_source().values() for name in own]
        if dataset.augmenter and "iou" in rewards:  # it reads answers as times, which data.augment.speed must scale
            dataset.augmenter.expect_times()
        datasets = [dataset] if eval_set is None else [dataset, eval_set]
        for rows in datasets:
            check_columns(rows)
        if self.rewards:
            with self._saying_what_rewards_are_for():
                self._check_rewards(self.rewards, [rows for rows in datasets if self.is_sampled(rows)])
        reports = [validate_rows(rows, partial(self._check_row, rows), self._cache_key(rows)) for rows in datasets]
        for report in reports:
            if self.rewards and self.is_sampled(report.dataset):
                check_user_rewards(self.rewards, report, self.family, self.config.rollout.samples)
        return reports

    def is_sampled(self, dataset: Dataset) -> bool:
        """Whether replies to these rows are sampled, and not only given."""
        return not self.objective or (dataset.is_held_out and self.rewards is not None)

    def _check_rewards(self, rewards: RewardManager, datasets: list[Dataset]) -> None:
        """Refuse rewards that do not fit the rows that get them, or that no row gets."""
        check_mix(rewards, datasets, needs_rewards=not (self.algorithm and self.config.algorithm.teacher))
        is_default_used, has_votes = False, self.algorithm and has_start_votes(rewards, self.config)
        for dataset in datasets:
            for data_source, rows in dataset.rows_by_source().items():
                rewards.check_columns(columns_of(dataset, rows), name_of_source(dataset, rows), data_source)
                is_default_used |= rewards.of(data_source) is rewards.of("")
                is_alone = dataset.is_held_out and self.config.eval.samples == 1 and not has_votes
                if is_alone and list(rewards.of(data_source).paid) == ["consensus"]:
                    raise UserError(
                        f"'consensus' has nothing to compare one reply to {dataset.name} with. Give those rows another "
                        "reward, such as wer, or raise eval.samples and eval.temperature."
                    )
        if self.has_own_specs and not is_default_used:
            raise UserError("`rewards` has no effect, because every row's source has rewards of its own. Remove it.")

    def check_best(self, eval_set: Dataset | None, has_callbacks: bool = False) -> None:
        """Refuse an `eval.best` that no evaluation will log. With callbacks, only the first evaluation can tell."""
        best = self.config.eval.best
        if not best or eval_set is None or not len(eval_set.usable) or has_callbacks:
            return
        names = metric_names(eval_set, self.rewards) if self.rewards else set()
        # A user's reward or a service may return named parts, which the first evaluation shows.
        has_parts = [reward.name for reward in (self.rewards.functions if self.rewards else ()) if not reward.bounds]
        whole = best.removeprefix("eval/").rpartition("/")[0]
        if whole in names and whole.rpartition("reward/")[2] in has_parts:
            return
        if objective := self.objective:
            prefixes = {"", *(f"{name}/" for name in eval_set.rows_by_set() if name)}
            names = set(map(objective.sampled_name, names))
            names |= {prefix + name for prefix in prefixes for name in objective.metrics}
        require_logged(self.config.eval, names)

    def check_training_set(self, dataset: Dataset) -> None:
        """Refuse rows that give no trained weight a gradient, or whose replies would harm the model."""
        if self.objective:
            self.objective.adopt_replies(dataset)
        trains = self.algorithm or self.objective
        if trains and "language" not in self.config.model.train and dataset.has_prompts and not dataset.has_media:
            raise UserError(f"model.train leaves out language and {dataset.name} has no media, so nothing would learn.")

    def workload(self, reports: list[ValidationReport]) -> Workload:
        """What the memory plan must hold, for these validated rows."""
        command = "eval" if self.command == "predict" else self.command
        workload = workload_of(command, self.config, self.family, reports, self.algorithm)
        workload = replace(workload, samples_held_out=bool(self.objective and self.rewards))
        workload.speech_models = self.speech_models
        return self.interaction.limit_workload(workload)

    def _check_row(self, dataset: Dataset, index: int, prompt: Prompt) -> int:
        """Return how many tokens may follow a row's prompt, or raise a `UserError` for a bad row."""
        reply_tokens = self.objective.longest_reply(dataset, prompt) if self.objective else 0
        if self.is_sampled(dataset):
            reply_tokens = max(reply_tokens, self._max_new_tokens(dataset))
            if self.rewards:
                self.rewards.check_row(prompt)
        if not self.objective:
            check_prompt(self.config, self.family, prompt)
            if self.teacher and not dataset.is_held_out:
                self.teacher.check_row(dataset, prompt)
        limit = self.family.context_length
        if limit and len(prompt.token_ids) + reply_tokens > limit:
            remedy = "Shorten it, or lower max_new_tokens" if self.is_sampled(dataset) else "Shorten the row"
            raise UserError(
                f"the prompt has {len(prompt.token_ids)} tokens with its media, and {reply_tokens} more would pass the "
                f"model's context of {limit}. {remedy}"
            )
        return reply_tokens

    def _cache_key(self, dataset: Dataset) -> list[Any]:
        """Every value that `_check_row` depends on. A row's cached validation holds only while these are the same."""
        config, family = self.config, self.family
        key: list[Any] = [_stamps(family.folder), family.settings.model_dump(mode="json"), type(family).__name__]
        if config.has_tools:  # their schemas are in every prompt
            key.append(self.interaction.eval_identity())
        if self.objective:
            key.append(self.command)
        if not self.is_sampled(dataset):
            return key
        key += [self._max_new_tokens(dataset), config.rollout.engine, bool(config.rollout.url)]
        if self.rewards:
            reward_model = config.reward_settings.model
            key += [(reward.name, bool(reward.check_row)) for reward in self.rewards.functions]
            key.append(list(self.rewards.weights_by_source()[""]))  # those of the sources are among the data's settings
            key += [
                config.reward_settings.affecting_scores(),
                reward_model and _stamps(model_folder(reward_model.path)),
            ]
        if self.teacher and not dataset.is_held_out:
            key.append(self.teacher.rules)
        return key

    def _max_new_tokens(self, dataset: Dataset) -> int:
        return (self.config.eval if dataset.is_held_out else self.config.rollout).max_new_tokens


def _require_separate_split(dataset: Dataset, eval_set: Dataset) -> None:
    """Refuse a default evaluation split that is also trained on, which the user may not know."""
    trained = {Path(table.name).resolve() for table in dataset.tables}
    for name, rows in eval_set.sources:
        table, _ = eval_set.place(rows.start)
        if has_splits(name) and Path(table.name).resolve() in trained:
            raise UserError(
                f"data.eval is {name}, which gives {table.name}, and data.train reads that too. "
                f"Name the held-out file, or its split as {name}#SPLIT."
            )


def require_model_choice(config: Config) -> None:
    """Refuse to answer with a config's `model.path` once the config has trained, unless the user has chosen it.

    In a training config that key names the start. An override chooses, and so does a path to other trained weights.
    """
    origin, model = config.origin, config.model
    is_changed = origin.model_path not in (None, model.path)
    if is_changed or {"model", "model.path", "model.adapter"} & set(origin.overridden):
        return
    is_stored = origin.file and origin.file.name == "config.yaml"
    run = run_of(Path(config.output).expanduser()) or (origin.file and is_stored and run_of(origin.file.parent))
    if not run:
        return
    stored = read_environment(run)["config"]["model"]
    weights, start = (
        Path(adapter or path).expanduser().resolve()
        for path, adapter in ((model.path, model.adapter), (stored["path"], stored.get("adapter")))
    )
    is_trained = run_of(weights) or export_metadata(weights) or (weights / "adapter_config.json").is_file()
    if weights == start or not is_trained:
        raise UserError(
            f"{run} holds a run, and model.path is not its result. Say which model is meant: add model.path={run} "
            f"for the trained one, or model.path={model.path} for that one. In Python, pass it to Config.load."
        )


def open_family(config: Config) -> Family:
    """Load the model's family, without weights, and refuse the settings that it does not support.

    An adapter's folder as `model.path` is rewritten in `config`, as its base model with `model.adapter`.
    """
    Runtime.from_settings(config.model)  # a device that is not there is refused before any download
    path = Path(config.model.path).expanduser()
    if (path / "adapter_config.json").is_file() and not (path / "config.json").is_file():
        if config.model.adapter:
            raise UserError(
                f"model.path is the adapter {path}, and model.adapter is another. Set model.path to their base model."
            )
        quantize = config.model.quantize or (None if config.is_legacy_run else export_metadata(path).get("quantize"))
        adapted = {"path": base_of(path), "adapter": str(path), "quantize": quantize}
        config.model = config.model.model_copy(update=adapted)
        log(f"{path} is an adapter, so it goes on training on its base model, {config.model.path}.")
    family = load_family(config.model)
    family.use_run_settings(config)
    check_adapter(config.model)
    if config.model.freeze_router and not family.has_experts:
        raise UserError(f"model.freeze_router has no effect, because {config.model.path} is no mixture of experts.")
    if config.model.quantize:
        require_extra("bitsandbytes")
    media_parts = [part for part in config.model.train if part != "language"]
    if media_parts and not family.modalities:
        raise UserError(f"model.train lists {media_parts[0]}, but {config.model.path} is a text model. Use [language].")
    video = config.data.video.model_copy(update={"sound": config.data.video.sound or None})  # false asks for nothing
    if video != VideoConfig() and "video" not in family.modalities:
        raise UserError(f"data.video has no effect, because {config.model.path} reads no video.")
    if config.data.video.sound and not family.supports_video_audio:
        raise UserError(
            f"data.video.sound is on, but {config.model.path} does not support a video's audio. Qwen's Omni models do."
        )
    for key, value in (("data.capitals", config.data.capitals), ("train.timestamp_kl", config.train.timestamp_kl)):
        if value and not family.is_encoder_decoder:
            raise UserError(f"{key} has no effect, because {config.model.path} is no Whisper. Remove it.")
    for key in ("crop_audio", "cut_at_pauses"):
        if getattr(config.data, key) and "audio" not in family.modalities:
            raise UserError(f"data.{key} has no effect, because {config.model.path} reads no audio.")
    if config.data.crop_audio is True and not family.longest_audio:
        raise UserError(f"data.crop_audio has no effect, because {config.model.path} has no limit on a clip's length.")
    return family


def revalidated(config: Config) -> Config:
    """Copy a config and validate it again, because editing its lists and mappings in place skips validation."""
    if not isinstance(config, Config):
        raise UserError(f"Expected a Config, not {type(config).__name__}. Use lightrft.Config.load(path or dict).")
    copy = config.model_copy(deep=True)
    values = copy.model_dump(warnings=False)
    validate(Config, values)
    refuse_masks(values)
    return copy


def _stamps(folder: Path) -> list[Any]:
    """File stamps of a model's config, tokenizer and processor. Its weights may not have been fetched yet."""
    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.endswith(_WEIGHTS))
    return [(file.absolute(), stamp(file)) for file in files]
