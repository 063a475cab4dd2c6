"""Applies the table of rules, and the user's own, to the text of errors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from recorders._text import printable
from recorders.analysis.diagnosis.evidence import Clue, Strength
from recorders.analysis.diagnosis.exit_cause import ErrorText
from recorders.analysis.diagnosis.root_causes.rules import (
    BOILERPLATE,
    BUILT_IN_ERRORS,
    QUOTED_CODE,
    RELAYED,
    RULES,
    Rule,
)
from recorders.summary.findings import ROOT_CAUSES

#: Of a longer message, only this much of each end is searched.
_SEARCHED_CHARACTERS = 4000
_QUOTED_CHARACTERS = 100
#: A rank's prefix, and the module before an exception's name. Ray's tells whose memory it means.
_QUALIFIERS = re.compile(
    r"^(?:\[\w+\]: ?)*(?:(?!ray\.)(?:\w+\.)+(?=\w+(?:Error|Exception|Timeout)\b))?", re.MULTILINE
)
_MISSING_FILE = re.compile(r"FileNotFoundError|no such file|NoSuchKey", re.IGNORECASE)


def classify(
    errors: Sequence[ErrorText], *, phase: str = "", user_rules: Mapping[str, str] | None = None
) -> Clue | None:
    """Return the strongest clue in an exception and its chain, or None if no rule matches.

    Args:
        errors: The exception and then those behind it. Of equal clues, the innermost decides.
        phase: Where it was raised.
        user_rules: Root causes by a phrase that the error contains. They go before the table.
    """
    texts = [_searched_text(error) for error in reversed(errors)]
    by_words = [_classify_one(text, phase, user_rules or {}) for text in texts]
    by_type = [
        _first_match(text, (BUILT_IN_ERRORS,))
        for text, clue in zip(texts, by_words, strict=True)
        if clue is None
    ]
    best = max(filter(None, by_words + by_type), key=lambda clue: clue.strength, default=None)
    if best and best.blames_host and any(re.search(RELAYED, text) for text in texts):
        return replace(best, blames_host=False)
    return best


def _searched_text(error: ErrorText) -> str:
    message = error.message
    if len(message) > 2 * _SEARCHED_CHARACTERS:
        message = f"{message[:_SEARCHED_CHARACTERS]}\n{message[-_SEARCHED_CHARACTERS:]}"
    return f"{error.type}: {message}" if error.type else message


def _classify_one(text: str, phase: str, user_rules: Mapping[str, str]) -> Clue | None:
    for phrase, name in user_rules.items():
        root_cause = next((cause for cause in ROOT_CAUSES if cause == name), None)
        if root_cause and phrase and phrase.lower() in text.lower():
            sentence = f'The error contains "{printable(phrase)}", which is in root_cause_rules.'
            return Clue(sentence, root_cause, Strength.CONFIGURED)
    clue = _first_match(text, RULES)
    is_loading = phase == "data_loading" or "in DataLoader worker process" in text
    if clue is None and is_loading and _MISSING_FILE.search(text):
        return Clue("A file was missing while data was being loaded.", "data", Strength.LIKELY)
    return clue


@lru_cache(maxsize=256)
def _first_match(text: str, rules: tuple[Rule, ...]) -> Clue | None:
    """Return the clue of the first rule that matches. Every export asks again, hence the cache."""
    text = _QUALIFIERS.sub("", text)
    for pattern in (*BOILERPLATE, *QUOTED_CODE):
        text = re.sub(pattern, "", text)
    for rule in rules:
        match = _compile(rule).search(text)
        if match:
            words = printable(" ".join(match[0].split())[:_QUOTED_CHARACTERS])
            return Clue(
                sentence=f'The error contains "{words}".',
                root_cause=rule.root_cause,
                strength=rule.strength,
                blames_host=rule.blames_host,
                is_permanent=rule.is_permanent,
            )
    return None


@cache
def _compile(rule: Rule) -> re.Pattern[str]:
    # A worker's traceback is quoted inside its parent's message, so `^` is the start of any line.
    return re.compile("|".join(rule.patterns), re.IGNORECASE | re.DOTALL | re.MULTILINE)
