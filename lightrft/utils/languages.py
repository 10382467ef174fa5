"""Read the names and codes that speech corpora give to languages, and spell numbers in English."""

import re
from contextlib import suppress
from functools import cache

_FLEURS_NAMES = {"filipino": "tl", "mandarin chinese": "zh", "cantonese chinese": "yue"}
_WHISPER_CODES = {"fil": "tl", "jv": "jw"}  # where it differs from BCP 47


@cache
def language_code(language: str, is_legacy: bool = False) -> str:
    """Return Whisper's code for a name, an ISO 639 code or a locale: `de` for German, deu, <|de|> and de-AT.

    A language that Whisper knows only as part of a larger one gets that one's code: `zh` for cmn, and `no` for nb.
    What it does not know comes back in lower case, without any script or region. `is_legacy` reads only
    Whisper's own names and codes, so that a run of release 0.2 skips the rows that it skipped.
    """
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    names = TO_LANGUAGE_CODE | ({} if is_legacy else _FLEURS_NAMES)
    name = language.strip("<|> ").lower().replace("_", " ")
    code = re.split("[- ]", name)[0] if re.match("[a-z]{2,3}[- ]", name) else name.partition("-")[0]
    code = names.get(name) or names.get(code, code)
    if code not in LANGUAGES and not is_legacy:
        import langcodes
        from langcodes.data_dicts import MACROLANGUAGES

        with suppress(langcodes.LanguageTagError):
            standard = langcodes.Language.get(code).language or code
            candidates = (_WHISPER_CODES.get(standard, standard), MACROLANGUAGES.get(standard))
            return next((str(candidate) for candidate in candidates if candidate in LANGUAGES), code)
    return str(code)


def in_english_words(text: str) -> str:
    """Spell out numbers. The library would drop a zero at the start, and has no names for huge numbers."""
    from transformers.models.speecht5.number_normalizer import EnglishNumberNormalizer

    text = re.sub(r"(?<![\d.,])0+", lambda zeros: " zero " * len(zeros[0]), text)
    with suppress(IndexError, ValueError):
        return str(EnglishNumberNormalizer()(text))
    return text
