"""A multiple-choice row's options, and which of them its answer names. Faults are ValueErrors that give the cause."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from hashlib import blake2b
from string import ascii_uppercase as LETTERS
from typing import Any

from surefoot.records.cells import as_text, decoded, is_blank

Options = dict[str, str]
"""Their texts, by the labels that the file gives them."""

_LISTS = ("choices", "options", "answerchoices", "answeroptions", "endings")
_PREFIXES = ("", "option", "choice", "answer", "op", "ending")
_WRONG = re.compile(r"(?:incorrect|wrong)(?:answer)?s?\d*|distractors?\d*")
_LABELLED = re.compile(r"\(?([A-Za-z])[.):]\s*(.+)", re.DOTALL)
_WAYS = ("label", "text", "index from 0", "index from 1")


def option_columns(names: Collection[str]) -> list[str]:
    if found := [name for name in _LISTS if name in names][:1] or sorted(filter(_WRONG.fullmatch, names)):
        return found
    for prefix in _PREFIXES:
        for labels in (LETTERS.lower(), range(26), range(1, 27)):
            found = [f"{prefix}{label}" for label in labels]
            if found[0] in names and found[1] in names:
                return found[: next((n for n, name in enumerate(found) if name not in names), None)]
    return []


def lists_wrong_answers(columns: list[str]) -> bool:
    return bool(columns and _WRONG.fullmatch(columns[0]))


def options_in(fields: dict[str, Any], columns: list[str]) -> Options:
    pairs: list[tuple[Any, Any]]
    if len(columns) != 1:
        pairs = [(re.sub(r"^\D*(?=\d+$|\D$)", "", name), fields.get(name)) for name in columns]
    elif isinstance(value := decoded(fields.get(columns[0])), dict):
        apart = isinstance(value.get("text"), list) and isinstance(value.get("label"), list)  # as in ARC
        pairs = list(zip(value["label"], value["text"], strict=True) if apart else value.items())
    elif not isinstance(value, list):
        raise ValueError(f"'{columns[0]}' must be a list or a mapping of options")
    elif len(value) > len(LETTERS):
        raise ValueError(f"there are over {len(LETTERS)} options")
    elif all(isinstance(each, dict) for each in value):
        pairs = [(each.get("label", letter), each.get("text")) for letter, each in zip(LETTERS, value, strict=False)]
    else:
        marks = [_LABELLED.fullmatch(str(each).strip()) for each in value]
        lettered = all(mark and mark[1].upper() == letter for letter, mark in zip(LETTERS, marks, strict=False))
        pairs = list(zip(LETTERS, [mark[2] for mark in marks if mark] if lettered else value, strict=False))
    while pairs and _is_empty(pairs[-1][1]):
        pairs.pop()
    if blank := [label for label, text in pairs if _is_empty(text)]:
        raise ValueError(f"option {str(blank[0]).upper()} is blank")
    options = {as_text(label).upper(): as_text(text) for label, text in pairs}
    if not 2 <= len(options) == len(pairs) <= len(LETTERS):
        raise ValueError(f"there must be from 2 to {len(LETTERS)} options, each with a label of its own")
    return dict(sorted(options.items())) if set(options) == set(LETTERS[: len(options)]) else options


def _is_empty(option: Any) -> bool:
    return not option.strip() if isinstance(option, str) else is_blank(option)  # "null" may be an option


def shuffled(question: str, right: Any, fields: dict[str, Any], columns: list[str]) -> tuple[list[str], int]:
    """The options in an order that the question seeds, and the place of the right one."""
    cells = [decoded(fields.get(name)) if name.endswith("s") else fields.get(name) for name in columns]
    wrong = [each for cell in cells for each in (cell if isinstance(cell, list) else [cell]) if not _is_empty(each)]
    texts = [as_text(each) for each in (right, *wrong)]
    if not 2 <= len(texts) <= len(LETTERS) or texts[0] in texts[1:]:
        raise ValueError(f"there must be from 1 to {len(LETTERS) - 1} incorrect answers, and none like the correct one")
    options = sorted(texts, key=lambda text: blake2b(f"{question}\n{text}".encode(errors="replace")).digest())
    return options, options.index(texts[0])


def _readings(answer: Any, options: Options) -> dict[str, int]:
    """The place of the option that the answer names, in each way in which it can be read."""
    given, labels, texts = as_text(answer), list(options), list(options.values())
    found, label = {}, given.strip("().: ").upper()
    for known in (list(LETTERS[: len(labels)]), labels):
        if label in known:
            found["label"] = known.index(label)
    both = _LABELLED.fullmatch(given)
    if both and options.get(both[1].upper()) == both[2]:
        found["label"] = labels.index(both[1].upper())
    alike = [n for n, text in enumerate(texts) if text == given]
    if len(alike := alike or [n for n, text in enumerate(texts) if text.casefold() == given.casefold()]) == 1:
        found["text"] = alike[0]
    if (index := re.fullmatch(r"([0-9]{1,2})(?:\.0)?", given)) and not labels[0].isdigit():
        found |= {f"index from {n}": int(index[1]) - n for n in (0, 1) if 0 <= int(index[1]) - n < len(texts)}
    return found


def ways_of(rows: Iterable[tuple[Any, Options]]) -> list[str]:
    """The ways of naming an option that fit most rows of a file. An index counts from 0 unless only 1 fits."""
    fits = Counter(way for answer, options in rows for way in _readings(answer, options))
    if fits[_WAYS[3]] <= fits[_WAYS[2]]:
        del fits[_WAYS[3]]
    return [way for way in _WAYS if fits[way] == max(fits.values(), default=None)]


def place_of(answer: Any, options: Options, ways: list[str]) -> int:
    readings = _readings(answer, options)
    found = {way: readings[way] for way in ways if way in readings}
    if not found and not (as_text(answer).isdigit() and any(text[0].isdigit() for text in options.values())):
        found = {way: readings[way] for way in _WAYS[:3] if way in readings and _WAYS[3] not in ways}
    if len(set(found.values())) > 1:
        raise ValueError(f"the answer {as_text(answer)[:40]} may be an option's {' or its '.join(found)}")
    if not found:
        raise ValueError(f"the answer {as_text(answer)[:40]} names no single option by its {(ways or _WAYS)[0]}")
    return next(iter(found.values()))
