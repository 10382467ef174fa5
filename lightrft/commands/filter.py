"""`lightrft filter`: sample each training row as a step would, and write back those whose pass rates are in a band."""

import hashlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from lightrft.commands.answering import answer_rows, identity_of, prepare
from lightrft.commands.inference import join_ranks
from lightrft.commands.preflight import Preflight, interaction_of, require_model_choice, revalidated
from lightrft.config import Config
from lightrft.config.data import named_sources
from lightrft.config.rollout import EvalConfig, Sampling
from lightrft.data.dataset import Dataset
from lightrft.data.export import check_writable, write_back
from lightrft.data.named import source_names
from lightrft.errors import UserError
from lightrft.evaluation.corpus import Record
from lightrft.evaluation.folder import EvalFolder, named_folder
from lightrft.evaluation.results import pass_rate
from lightrft.evaluation.tables import show_table
from lightrft.rewards.failures import FailureValues
from lightrft.rewards.manager import RewardManager
from lightrft.utils import distributed
from lightrft.utils.cache import digest
from lightrft.utils.console import log, warn
from lightrft.utils.files import replacing, writing

Rates = dict[str, float | None]  # a row's new columns. None: all of its samples met a service's outage
_COLUMNS = {"intact": "pass_rate", "blank": "blind_pass_rate"}
_GAP = "best_median_gap"


@dataclass(frozen=True)
class Band:
    """The pass rates and gaps of the rows to keep. Each bound is inclusive, and None leaves that side open."""

    min: float | None = None
    max: float | None = None
    max_blind: float | None = None
    min_gap: float | None = None
    max_gap: float | None = None

    @property
    def has_gap(self) -> bool:
        """Whether rows are chosen by the gap between their median and their best sample."""
        return self.min_gap is not None or self.max_gap is not None

    def holds(self, rates: Rates) -> bool:
        """Whether a row is kept. A rate that is unknown meets no bound."""
        return (
            _is_within(rates["pass_rate"], self.min, self.max)
            and _is_within(rates.get("blind_pass_rate"), None, self.max_blind)
            and _is_within(rates.get(_GAP), self.min_gap, self.max_gap)
        )


def _is_within(value: float | None, least: float | None, most: float | None) -> bool:
    if value is None:
        return least is None and most is None
    return (least is None or value >= least) and (most is None or value <= most)


def run_filter(config: Config, out: Path, blind: bool, band: Band) -> None:
    """Write the rows of `data.train` that are within `band` to `out`, each with its pass rates."""
    require_model_choice(config)
    config, blind = _as_evaluation(revalidated(config)), blind or band.max_blind is not None
    for option, least, most in (("", band.min, band.max), ("-gap", band.min_gap, band.max_gap)):
        if least is not None and most is not None and least > most:
            raise UserError(f"--min{option} {least:g} is above --max{option} {most:g}, so no row would be kept.")
    if band.has_gap and config.rollout.samples < 2:
        raise UserError("One sample has no gap between its median and its best. Raise rollout.samples.")
    if blind:
        interaction_of(config).require_prompts("--blind")
    join_ranks(config)
    evaluation = prepare(config, lambda preflight: _open_rows(preflight, out))
    dataset = evaluation.report.dataset
    if blind and not dataset.has_media:
        raise UserError(f"--blind blanks the rows' media, and {dataset.name} has none.")
    variants = ["intact", "blank"] if blind else ["intact"]
    parent = Path(config.output).expanduser() / "filters"
    path = named_folder(parent, evaluation.weights.path, source_names(config.data.train, config.data))
    folder = EvalFolder(path, identity_of(evaluation, "rollout"))
    with folder.claimed() as stored, closing(dataset):
        answers = answer_rows(evaluation, dict.fromkeys(variants, dataset.usable), {}, stored, folder)
    samples = (sample for record in answers.values() for sample in record["completions"])
    worst = evaluation.rewards.failure_values(samples)
    rates = {
        row: {
            _COLUMNS[variant]: pass_rate(answers[variant, row]["completions"], evaluation.rewards, worst)
            for variant in variants
        }
        for row in dataset.usable
    }
    if band.has_gap:
        for row, row_rates in rates.items():
            row_rates[_GAP] = _best_median_gap(answers["intact", row]["completions"], evaluation.rewards, worst)
    _show_rates(list(rates.values()))
    kept = {row: row_rates for row, row_rates in rates.items() if band.holds(row_rates)}
    if not kept:
        raise UserError(f"No row is within the bounds, so {out} is not written. Other bounds reuse these samples.")
    distributed.run_on_rank0(lambda: _write(config, dataset, kept, out))
    log(f"\nWrote {len(kept):,} of {len(rates):,} rows to {out}. Their samples are in {folder.answers}")


def _best_median_gap(completions: list[Record], rewards: RewardManager, worst: FailureValues) -> float | None:
    """What a row can teach: by how much its best sample beats its median one, each scored as the pass rate is."""
    scores = [score for sample in completions if (score := pass_rate([sample], rewards, worst)) is not None]
    # Rounded, so that one word in ten meets a bound of 0.1.
    return round(max(scores) - median(scores), 9) if scores else None


def _as_evaluation(config: Config) -> Config:
    """The config of an evaluation that samples as training does, on all of `data.train`."""
    if config.data.train is None:
        raise UserError("lightrft filter needs data.train, the rows to sample.")
    first, *others = named_sources(config.data.train) or [""]
    if others:
        raise UserError(
            f"lightrft filter writes one file, in which the rows would lose their sources. Filter each by itself: for "
            f"'{first}', add {' '.join(f'data.train.{name}=null' for name in others)}."
        )
    unset = {"max_new_tokens"} - config.rollout.model_fields_set  # a model that speaks chooses its own
    sampling = EvalConfig(**config.rollout.model_dump(include=set(Sampling.model_fields) - unset))
    data = config.data.model_copy(update={"eval_share": None, "eval_by": None})
    return config.model_copy(update={"eval": sampling, "data": data})


def _open_rows(preflight: Preflight, out: Path) -> Dataset:
    """Open `data.train`. `out` may replace only what an earlier filter wrote, and never rows that the config names."""
    config = preflight.config
    dataset = preflight.open(config.data.train, "data.train")
    check_writable(out)
    if not out.exists():
        return dataset
    if not _is_ours(config, out):
        raise UserError(f"{out} holds rows that would be lost. Name a new file, or remove this one.")
    inputs = [dataset]
    if config.data.eval:
        inputs.append(preflight.open_held_out())
    for rows in inputs:
        if any(Path(table.name).resolve() == out.resolve() for table in rows.tables):
            raise UserError(
                f"{out} is an input, in data.train or data.eval, so its rows would be lost. Name a new file."
            )
    return dataset


def _receipt(config: Config, out: Path) -> tuple[Path, bytes]:
    """The file which records that a filter wrote `out`, and what that holds if `out` has not changed since."""
    with out.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return Path(config.output).expanduser() / "filters" / ".written" / f"{digest(out.resolve()):016x}", content.encode()


def _is_ours(config: Config, out: Path) -> bool:
    receipt, content = _receipt(config, out)
    return receipt.is_file() and receipt.read_bytes() == content


def _write(config: Config, dataset: Dataset, kept: dict[int, Rates], out: Path) -> None:
    write_back(dataset, kept, out, may_replace=lambda: _is_ours(config, out))
    receipt, content = _receipt(config, out)
    with writing(receipt, f"{out} is whole."), replacing(receipt) as file:
        file.write(content)


def _show_rates(rates: list[Rates]) -> None:
    """Print how many rows have each range of pass rates."""
    ranges = {
        "0": lambda rate: rate <= 0,
        "up to 0.25": lambda rate: 0 < rate <= 0.25,
        "up to 0.5": lambda rate: 0.25 < rate <= 0.5,
        "up to 0.75": lambda rate: 0.5 < rate <= 0.75,
        "under 1": lambda rate: 0.75 < rate < 1,
        "1": lambda rate: rate >= 1,
    }
    known = {column: [row[column] for row in rates if row[column] is not None] for column in rates[0]}
    counts = [[name, *(f"{sum(map(holds, column)):,}" for column in known.values())] for name, holds in ranges.items()]
    show_table([["rows with a", *known], *counts])
    if unknown := sum(None in row.values() for row in rates):
        warn(f"{unknown:,} rows have no pass rate, because a service was out. Run the same command to retry.")
