"""`lightrft check`: what training checks before it loads weights, with all that it finds."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

from lightrft.algorithms.algorithm import Algorithm
from lightrft.config import Config
from lightrft.console import say, warn
from lightrft.data.check import columns_of
from lightrft.data.findings import Findings, warn_of
from lightrft.errors import UserError
from lightrft.models.families.base import Family
from lightrft.report.sinks import check_sinks
from lightrft.rewards.scoring import Rewards
from lightrft.rollout import open_player
from lightrft.rollout.support import check_engine
from lightrft.training.memory import describe_memory
from lightrft.training.parallel import check_sharding
from lightrft.training.preflight import (
    open_family,
    open_held_out,
    open_inputs,
    require_gradient,
    survey_for_replies,
    survey_for_rewards,
)
from lightrft.training.reward_model import PreferenceTrainer
from lightrft.training.sft import ReplyTrainer
from lightrft.types import Prompt

Report = dict[str, list[dict[str, Any]]]


def run_check(config: Config, as_json: bool) -> None:
    """Raises a `UserError` at the end if there is any problem."""
    report: Report = {"rows": [], "problems": []}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            only_eval = config.data.train is None and config.data.eval is not None
            (_check_evaluation if only_eval else _check_training)(config, report, as_json)
            if not report["problems"]:
                say("No problems.")
    except UserError as error:
        report["problems"].append({"row": None, "file": None, "reason": str(error)})
        raise
    finally:
        if as_json and (sys.exception() is None or isinstance(sys.exception(), UserError)):
            print(json.dumps(report, default=str))
    if count := len(report["problems"]):
        remedy = (
            "Training will skip them." if config.data.skip_bad_rows else "Mend them, or set data.skip_bad_rows=true."
        )
        raise UserError(f"{count:,} rows have problems. {remedy}")


def _check_evaluation(config: Config, report: Report, as_json: bool) -> None:
    rewards, family = Rewards(config.rewards, config), open_family(config)
    dataset = open_held_out(config, family)
    say("Checking for `lightrft eval`, because the config has no data.train.")
    _tell(survey_for_rewards(config, family, rewards, config.eval, dataset, None), config, family, report, as_json)
    check_engine(config, family)


def _check_training(config: Config, report: Report, as_json: bool) -> None:
    is_rl = config.rewards or config.agent
    algorithm, rewards = (Algorithm(config), Rewards(config.rewards, config)) if is_rl else (None, None)
    family, dataset, eval_set = open_inputs(config, None, None)
    if rewards:
        say("Checking for `lightrft train`.")
        sets = survey_for_rewards(config, family, rewards, config.rollout, dataset, eval_set)
    else:
        kind = PreferenceTrainer if {"chosen", "rejected"} & columns_of(dataset) else ReplyTrainer
        say(f"Checking for `lightrft {kind.command}`, because the config has no rewards.")
        sets = survey_for_replies(
            kind.command, family, kind(config, family, dataset, eval_set).longest_reply, dataset, eval_set
        )
    _tell(sets, config, family, report, as_json)
    say(describe_memory(config, family, algorithm))
    if not report["problems"]:
        require_gradient(config, dataset)
    check_sharding(config, family)
    check_sinks(config)
    if rewards:
        check_engine(config, family)


def _tell(sets: list[Findings], config: Config, family: Family, report: Report, as_json: bool) -> None:
    for found in sets:
        say("\n  ".join([found.summary(), *found.details()]))
        report["rows"] += _rows(found, family) if as_json else []
        for index, reason in found.problems.items():
            table, at = found.dataset.place(index)
            report["problems"].append({"row": at + 1, "file": table.name, "reason": reason})
        if found.problems:
            warn(found.listing())
    warn_of(*sets)
    for first in (sets[0].dataset.prompt(int(index)) for index in sets[0].usable[:1]):
        with open_player(config, family) as player:
            [state] = player.first_states([first], config.rollout.max_new_tokens) if player else [first]
        if not isinstance(state, Prompt):
            raise UserError(f"Task {first.id} does not start: {state.reason}")
        say(f"The first prompt, as the model reads it:\n{state.text}")


def _rows(found: Findings, family: Family) -> list[dict[str, Any]]:
    rows = []
    for index, tokens in zip(found.usable.tolist(), found.records["tokens"].tolist(), strict=True):
        row = found.dataset.row(index)
        answer = json.loads(json.dumps(row.fields.get("answer"), default=str), parse_constant=lambda _: None)  # no NaN
        rows.append({"id": row.name(index), "prompt": family.render(row.messages), "answer": answer, "tokens": tokens})
    return rows
