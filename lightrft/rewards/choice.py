"""`choice`: the completion names the right option and no other, by its text or its letter."""

import re
from numbers import Integral
from string import ascii_lowercase
from typing import Any

from lightrft.errors import UserError
from lightrft.rewards.answers import final_answer, normalize
from lightrft.rewards.exact import accepted_answers

_LETTERED = re.compile(r"[(\[]?([a-z])(?:[)\].:]+ ?(.*))?")  # b, (b), b. text
_ANOTHER_LETTER = re.compile(r"\b[a-z]([)\].:,]|$)")


def choice(completion: str, row: dict[str, Any]) -> float:
    """Score a multiple-choice answer: 1 if the completion names the right option and no other, else 0."""
    options, right = right_options(row)
    is_spelt_out = not options and normalize(final_answer(completion) or "") in right
    return float(is_spelt_out or chosen_option(completion, row) in right)


def chosen_option(completion: str, row: dict[str, Any]) -> str | None:
    """Return the one option that the completion names, normalised."""
    text = normalize(final_answer(completion) or "")
    if not text:
        return None
    if options := options_of(row):
        return _named_option(text, [normalize(option) for option in options])
    # The options are in the prompt alone, so a letter can be checked only against a letter.
    lettered = _LETTERED.fullmatch(text)
    return lettered[1] if lettered and not _ANOTHER_LETTER.search(lettered[2] or "") else text


def options_of(row: dict[str, Any]) -> list[Any]:
    """Return the row's `choices` without labels such as "A.", or [] if it has none."""
    choices = row.get("choices")
    if choices is None:
        return []
    if hasattr(choices, "tolist"):
        choices = choices.tolist()
    if not isinstance(choices, list | tuple) or not choices:
        raise UserError(f"'choices' should be a list of options, not {choices!r:.80}")
    return _without_labels(list(choices))


def right_options(row: dict[str, Any]) -> tuple[list[str], set[str]]:
    """Return the options' texts and the right ones. An `answer` is an option's text, letter or index from 0."""
    answers, choices = accepted_answers(row), options_of(row)
    if not choices:
        if any(isinstance(answer, Integral) for answer in answers):
            raise UserError(f"the answer {answers[0]} may be an index, but the row has no 'choices'. See data.columns")
        return [], {_without_brackets(normalize(answer)) for answer in answers}
    return [normalize(option) for option in choices], {_right_option(answer, choices) for answer in answers}


def _without_brackets(answer: str) -> str:
    lettered = _LETTERED.fullmatch(answer)
    return lettered[1] if lettered and not lettered[2] else answer


def _without_labels(choices: list[Any]) -> list[Any]:
    """Strip labels if every option has its own: ["A. cat", "B. dog"] holds the options cat and dog."""
    matches = [_LETTERED.fullmatch(normalize(option)) for option in choices]
    lettered = zip(matches, ascii_lowercase, strict=False)
    texts = [match[2] for match, letter in lettered if match and match[1] == letter and match[2]]
    return texts if len(texts) == len(choices) else choices


def _right_option(answer: Any, choices: list[Any]) -> str:
    options = [normalize(option) for option in choices]
    named = _named_option(normalize(answer), options)
    is_index = isinstance(answer, Integral) and not isinstance(answer, bool) and 0 <= int(answer) < len(options)
    if is_index and answer not in choices:
        if named not in (None, options[int(answer)]):
            raise UserError(f"the answer {answer} may be an index or an option of {choices}. Give the option as text")
        return options[int(answer)]
    if named is None:
        raise UserError(f"the answer {answer!r} is none of the choices {choices}")
    return named


def _named_option(text: str, options: list[str]) -> str | None:
    quoted = len(text) > 2 and text[0] == text[-1] and text[0] in "'\""
    for spelling in (text, normalize(text[1:-1])) if quoted else (text,):
        if spelling in options:
            return spelling
    match = _LETTERED.fullmatch(text)
    if not match or (index := ascii_lowercase.index(match[1])) >= len(options):
        return None
    return options[index] if match[2] in (None, "", options[index]) else None
