"""`model.processor`: settings that are written into the processor, so that the exported model keeps them."""

from typing import Any

from lightrft.errors import UserError, suggestion

_PARTS = ("image_processor", "video_processor", "feature_extractor", "audio_processor")


def set_options(processor: Any, options: dict[str, Any]) -> None:
    """Set each option on the parts of the processor that have it."""
    parts = [processor, *(getattr(processor, name) for name in _PARTS if hasattr(processor, name))]
    settings = [{name: value for name, value in part.to_dict().items() if not isinstance(value, str)} for part in parts]
    for name, value in options.items():
        owners = [(part, values[name]) for part, values in zip(parts, settings, strict=True) if name in values]
        if not owners or name in _PARTS:
            known = {name for values in settings for name in values} - set(_PARTS)
            raise UserError(f"model.processor.{name} has no effect on this model. {suggestion(name, known)}")
        for part, stored in owners:
            _require_like(name, value, stored)
            is_size = isinstance(stored, dict)
            setattr(part, name, type(getattr(part, name))(**value) if is_size else value)


def _require_like(name: str, value: Any, stored: Any) -> None:
    if isinstance(stored, dict):
        fits = isinstance(value, dict) and value.keys() == stored.keys() and all(map(is_count, value.values()))
    else:
        fits = stored is None or type(value) is type(stored) or (type(value), type(stored)) == (int, float)
    if not fits:
        raise UserError(f"model.processor.{name} should be like {stored!r}, but is {value!r}.")


def is_count(value: Any) -> bool:
    """Whether the value is a positive int, and not a bool."""
    return type(value) is int and value > 0
