"""`wer` and `cer`: 1 minus a transcript's word or character error rate. A rate above 1 scores below 0."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

from lightrft.config.rewards import Normalizer
from lightrft.errors import UserError
from lightrft.rewards.builtin.answers import (
    APOSTROPHES,
    TURKISH,
    UNSPACED,
    final_answer,
    fold_case,
    normalize,
    stated_text,
)
from lightrft.rewards.builtin.exact import read_references
from lightrft.utils.languages import in_english_words

Unit = Literal["word", "character"]
_UNSPACED = re.compile(f" ?([{UNSPACED}]) ?")
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TURKIC = {"tr", "tur", "turkish", "az", "aze", "azerbaijani", "crh"}  # the languages that pair I with a dotless i
_TAG = re.compile(  # what corpora and models write for no speech: [noise], <unk>, <COMMA>, <|0.00|>, {breath}, (laughs)
    r"<[^\s<>]{1,40}(?: [^\s<>]{1,20}){0,2}>|\[ ?[^\s\[\]]{1,40}(?: [^\s\[\]]{1,20}){0,2} ?\]"
    r"|\{[\w-]{1,20}\}|\+\+\w{1,20}\+\+|[\u2669-\u266c]"
    r"|(?i:[(*](?:laugh|applause|music|noise|cough|sigh|silence|inaudible|unintelligible)[a-z]{0,3}[)*]|%hesitation)"
)
TIME_STAMP = re.compile(r"<\|[\d.]+\|>")
_UNWRITTEN = re.compile(f"[{APOSTROPHES}`\u0640]")  # the last only stretches an Arabic word
# Romanian's s and t with a cedilla or a comma, Arabic's and Persian's yeh and kaf, and the minus signs.
_SAME_LETTERS = str.maketrans("\u0219\u021b\u06cc\u06a9\u2212\u2013\u2010", "\u015f\u0163\u064a\u0643---")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
# Punctuation that is spoken: a minus sign, a decimal point and a percent sign.
_IN_NUMBER = re.compile(rf"((?<![^\W{UNSPACED}])(?<![-%.])(?:-[.$€£]?|\.)(?=\d)|(?<=\d)(?:[.,](?=\d)|%))")
# The signs in a number that are spoken, with their English words. What is left between digits only sets them apart.
_SIGNS: dict[str, Any] = {
    r"(?<![\w%.,-])[-\u2212](?=[.$€£]?\d)": " minus ",
    r"(?<![^\W\d])(?<!\.)\.(\d+)": lambda decimals: f" point {' '.join(decimals[1])}",
    r"(?<=\d)/(?=\d)": " over ",
    "%": " percent ",
    r"[-.,](?=\d)": " ",
}
_DIGIT_WORDS = re.compile(rf"\b(?:(?:oh|{'|'.join(_DIGITS)})\b\W*){{2,}}")
_YEAR = re.compile(r"\b(1[1-9]|20)([1-9]\d)\b")


class Errors(NamedTuple):
    """A transcript's errors against one reference, in words or in characters, as jiwer counts them."""

    substitutions: int
    deletions: int
    insertions: int
    length: int  # of the reference
    alignment: list[tuple[str, str, str]]  # equal, substitute, delete or insert; the reference's and the hypothesis's
    reference: str  # normalised, as is the hypothesis
    hypothesis: str

    @property
    def total(self) -> int:
        """The edit distance."""
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """The error rate. Where the reference has no speech, any word is a whole error."""
        return self.total / max(self.length, 1)


def wer(completion: str, row: dict[str, Any], normalizer: Normalizer | None = None) -> float:
    """Score a transcript by its word error rate against the closest reference, from 1 down to -1."""
    return _score(transcript_errors(completion, row, "word", normalizer).rate)


def cer(completion: str, row: dict[str, Any], normalizer: Normalizer | None = None) -> float:
    """Score a transcript by its character error rate against the closest reference, from 1 down to -1."""
    return _score(transcript_errors(completion, row, "character", normalizer).rate)


def _score(rate: float) -> float:
    """Past a rate of 1, each error still costs, but less: one long loop must not flatten its group's advantages."""
    return 1 - rate if rate <= 1 else 1 / rate - 1


def speech_score(text: str, heard: str, unit: Unit) -> float:
    """Score a clip by the error rate of what a recogniser heard in it, from 1 down to -1."""
    return _score(speech_errors(text, heard, unit).rate)


def speech_errors(text: str, heard: str, unit: Unit = "word") -> Errors:
    """Align what was heard with its text. Whisper writes "four two" as 42, so digits get their best reading."""
    readings = dict.fromkeys(zip(_readings(text), _readings(heard), strict=True))
    aligned = (_align(normalize_transcript(own), normalize_transcript(other), unit) for own, other in readings)
    return min(aligned, key=lambda errors: errors.rate)


def _readings(text: str) -> tuple[str, str, str, str]:
    """A text as it is, and with its numbers in English words: digit by digit, as amounts, and as years."""
    spelled = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text.lower())
    for sign, words in _SIGNS.items():
        spelled = re.sub(sign, words, spelled)
    digits = re.sub("[0-9]", lambda digit: f" {_DIGITS[int(digit[0])]} ", spelled)
    digits = _DIGIT_WORDS.sub(lambda words: words[0].replace("oh", "zero"), digits)
    return text, digits, in_english_words(spelled), in_english_words(_YEAR.sub(r"\1 \2", spelled))


def transcripts_of(row: dict[str, Any], read: Callable[[str], str | None] = final_answer) -> list[str]:
    """Do as `read_references`, but an answer may be empty: that of a clip without speech."""
    answer = row.get("answer")
    answers = list(answer) if isinstance(answer, list | tuple) else [answer]
    spoken = [text for text in answers if not _is_empty(text)]
    if len(spoken) == len(answers):
        return read_references(row, read)
    return [*(read_references({"answer": spoken}, read) if spoken else ()), ""]


def _is_empty(answer: Any) -> bool:
    text = final_answer(answer) if isinstance(answer, str) else None
    return text is not None and not normalize(text)


def require_words(row: dict[str, Any], normalizer: Normalizer | None) -> None:
    """Refuse a reference without words, as release 0.2 did. A run that it began skips the same rows."""
    for text in read_references(row, stated_text):
        if not normalize_transcript(text, normalizer) and (normalizer or not _TAG.search(text)):
            raise UserError(f"the answer {row['answer']!r:.80} has no words once normalised, so no error rate")


def transcript_errors(
    completion: str, row: dict[str, Any], unit: Unit = "word", normalizer: Normalizer | None = None
) -> Errors:
    """Align a completion's transcript with the row's reference that gives it the lowest error rate."""
    said, aligned = stated_text(completion) or "", []
    language = re.split("[-_]", str(row.get("language") or "").lower())[0]
    for text in transcripts_of(row, stated_text):
        # Without a language, a Turkish letter may be that of a name in another language.
        for is_turkish in {language in _TURKIC} if language else {False, bool(TURKISH.search(text + said))}:
            reference, hypothesis = (normalize_transcript(side, normalizer, is_turkish) for side in (text, said))
            if not reference and final_answer(completion) is None:  # a reply that cannot be read is not silence
                hypothesis = " ".join(completion.split())
            aligned.append(_align(reference, hypothesis, unit))
    return min(aligned, key=lambda errors: errors.rate)


@lru_cache(maxsize=1024)  # a group shares its reference, and often its transcripts
def normalize_transcript(text: str, normalizer: Normalizer | None = None, is_turkish: bool = False) -> str:
    """Apply one of Whisper's normalisers, or else keep only what is spoken."""
    text = TIME_STAMP.sub(" ", text)  # Whisper's normalisers would join the words on its two sides
    return " ".join((_whisper_normalizer(normalizer)(text) if normalizer else _spoken(text, is_turkish)).split())


def _spoken(text: str, is_turkish: bool) -> str:
    """Drop tags, letter case and punctuation. Combining marks stay: in many scripts they are the vowels."""
    text = re.sub("(?<=\\d)\uff0c", " ", text)  # Chinese's comma is no decimal comma
    text = _TAG.sub(" ", unicodedata.normalize("NFKC", _UNWRITTEN.sub("", text)))
    text = unicodedata.normalize("NFKC", fold_case(text, is_turkish)).translate(_SAME_LETTERS)
    text = "".join(str(int(char)) if char.isdecimal() else char for char in text if unicodedata.category(char) != "Cf")
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text.replace(" %", "%"))
    pieces = _IN_NUMBER.split(text)  # text, a number's sign or point, text, ...
    pieces[::2] = (
        "".join(" " if unicodedata.category(char)[0] == "P" else char for char in piece) for piece in pieces[::2]
    )
    return "".join(pieces).replace(",", ".")


@cache
def _whisper_normalizer(name: Normalizer) -> Callable[[str], str]:
    """The rules are transformers', which published figures use. It has no table of spellings of its own."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer
    from whisper_normalizer.english import EnglishSpellingNormalizer

    normalizer: Callable[[str], str]
    normalizer = (
        EnglishTextNormalizer(EnglishSpellingNormalizer().mapping) if name == "english" else BasicTextNormalizer()
    )
    return normalizer


@lru_cache(maxsize=4096)
def word_error_rate(reference: str, hypothesis: str) -> float:
    """Compare two transcripts that are normalised already."""
    return _align(reference, hypothesis, "word").rate


def _align(reference: str, hypothesis: str, unit: Unit) -> Errors:
    import jiwer

    # In a script without spaces each character is a word, and a space is no character.
    process, space = (jiwer.process_words, " ") if unit == "word" else (jiwer.process_characters, "")
    reference, hypothesis = (_UNSPACED.sub(rf"{space}\1{space}", text) for text in (reference, hypothesis))
    output = process(reference, hypothesis)
    [expected], [heard], [chunks] = output.references, output.hypotheses, output.alignments
    alignment = [
        (
            chunk.type,
            space.join(expected[chunk.ref_start_idx : chunk.ref_end_idx]),
            space.join(heard[chunk.hyp_start_idx : chunk.hyp_end_idx]),
        )
        for chunk in chunks
    ]
    counts = output.substitutions, output.deletions, output.insertions
    return Errors(*counts, len(expected), alignment, reference, hypothesis)
