"""`wer` and `cer`: 1 minus a transcript's word or character error rate, and at least 0."""

import re
import unicodedata
from typing import Any

from lightrft.errors import UserError
from lightrft.rewards.answers import final_answer
from lightrft.rewards.exact import accepted_answers

# Thai and Lao, Burmese, Khmer, kana, Han: scripts with no spaces between their words.
_UNSPACED = re.compile(" ?([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]) ?")


def normalize_transcript(text: object) -> str:
    """Drop letter case and punctuation. Combining marks stay: in many scripts they are the vowels."""
    folded = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", str(text)).casefold())
    categories = ((char, unicodedata.category(char)) for char in folded)
    kept = (" " if category[0] == "P" else char for char, category in categories if category != "Cf")
    return " ".join("".join(kept).split())


def references(row: dict[str, Any]) -> list[str]:
    """List the row's normalised reference transcripts."""
    texts = [normalize_transcript(answer) for answer in accepted_answers(row)]
    if not all(texts):
        raise UserError(f"the answer {row['answer']!r:.80} has no words, so it has no error rate")
    return texts


def wer(completion: str, row: dict[str, Any]) -> float:
    """Score a transcript as 1 minus its word error rate against the closest reference."""
    return _closeness(completion, row, by_word=True)


def cer(completion: str, row: dict[str, Any]) -> float:
    """Score a transcript as 1 minus its character error rate against the closest reference."""
    return _closeness(completion, row, by_word=False)


def _closeness(completion: str, row: dict[str, Any], by_word: bool) -> float:
    import jiwer

    rate, spacing = (jiwer.wer, r" \1 ") if by_word else (jiwer.cer, r"\1")
    given = _UNSPACED.sub(spacing, normalize_transcript(final_answer(completion) or ""))
    right = [_UNSPACED.sub(spacing, reference) for reference in references(row)]
    return max(0.0, 1.0 - min(rate(reference, given) for reference in right))
