"""Whether an output folder is free, holds this run, or holds another that must not be touched."""

from pathlib import Path
from typing import Any

from lightrft.config import Config
from lightrft.errors import UserError, differences
from lightrft.runs.checkpoint import list_checkpoints
from lightrft.utils.console import log
from lightrft.utils.run_files import LOGS, read_environment

_RUN_FILES = ("config.yaml", "model", "adapter", "checkpoints", "replay", "report.html", *LOGS)
# A resumed run must be the same run. Its length, rates, memory settings and evaluation may change.
_FIXED_KEYS = (
    "model.path", "model.lora", "model.adapter", "model.quantize",
    "model.train", "model.processor", "data.video", "algorithm",
    "rollout.prompts", "rollout.samples", "rollout.temperature", "rollout.fire", "rollout.sync_every", "train.seed",
    "reward_settings.judge.model", "reward_settings.judge.template",
    "reward_settings.judge.max_score", "agent.options", "agent.max_turns", "agent.history", "agent.success",
    "agent.replay",
)  # fmt: skip


def refuse_other_runs(path: Path, config: Config, metadata: dict[str, Any]) -> None:
    """Raise unless `path` is free, or holds this same run. Logs the changes that a resume allows."""
    remedy = "Set output to another folder, or remove this one."
    if not (path / "environment.json").exists():
        if taken := [name for name in _RUN_FILES if (path / name).exists()]:
            raise UserError(f"{path} holds a {taken[0]} that a run would overwrite. {remedy}")
    elif list_checkpoints(path):
        stored = read_environment(path)
        stored_config = Config.load(stored["config"])
        stored_metadata = {key: stored.get(key) for key in metadata}
        if changes := differences(_identity(stored_config, stored_metadata), _identity(config, metadata)):
            raise UserError("\n".join([f"{path} holds a different run:", *changes, remedy]))
        before, after = stored_config.model_dump(mode="json"), config.model_dump(mode="json")
        if changes := differences(_flatten(before), _flatten(after)):
            log("\n".join(["Since this run last stopped, its config has changed:", *changes]))
    elif (path / "model").exists():
        raise UserError(f"{path} holds a finished run, with no checkpoint to resume from. {remedy}")


def _identity(config: Config, metadata: dict[str, Any]) -> dict[str, Any]:
    flat = _flatten(config.model_dump(mode="json", exclude={"agent": {"replay": {"max_scored"}}}))
    fixed = {key: value for key, value in flat.items() if key.startswith(_FIXED_KEYS)}
    fixed |= {f"algorithm.{key.replace('_', '.')}": value for key, value in (metadata.get("preset") or {}).items()}
    fixed["model.train"] = sorted(set(config.model.train))
    return fixed | {key: value for key, value in metadata.items() if key != "preset"}


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
