"""Saying what is wrong with config keys that we do not have: a slip, a fork's, another model's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches

MAX_NAMED = 12


def sections_of(keys: Collection[str]) -> set[str]:
    return {key[:end] for key in keys for end, letter in enumerate(key) if letter == "."}


def describe_unknown(unknown: Sequence[str], known: Collection[str], file: object = None) -> str:
    """An unknown section is named once, for all its keys. `file` is where they stand."""
    sections = sections_of(known)
    tops = Counter(_unknown_part(key, sections) for key in dict.fromkeys(unknown))
    names = [f"{top}.*" if count > 1 else next(_below(top, unknown)) for top, count in tops.items()]
    more = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
    is_one = sum(tops.values()) == 1
    text = f"unknown config key{'s' * (not is_one)} {', '.join(names[:MAX_NAMED])}{more}"
    text += f" in {file}" if file else ""
    if unknown[0] in sections:
        return f"{text}: {unknown[0]} is a section, which takes keys and no value"
    if nearest := _nearest(unknown[0], known):
        return f"{text}; did you mean {nearest}?"
    if not file:
        return text
    return (
        f"{text}: remove {'it' if is_one else 'them'}. A fork that changed the model itself "
        "can call token_adapter.d2.attach in its own code"
    )


def _unknown_part(key: str, sections: Collection[str]) -> str:
    return min(
        (one for one in {key, *sections_of([key])} if one not in sections), key=len, default=key
    )


def _below(top: str, keys: Sequence[str]) -> Iterator[str]:
    return (key for key in keys if f"{key}.".startswith(f"{top}."))


def _nearest(key: str, known: Collection[str]) -> str | None:
    """Find the same name in another case or section, or one like it in the same section."""
    section, _, name = key.upper().rpartition(".")
    parts = {one: one.upper().rpartition(".")[::2] for one in known}
    siblings = {own: one for one, (place, own) in parts.items() if place == section}
    namesakes = {one.upper(): one for one, (_, own) in parts.items() if own == name}
    for word, choices, cutoff in ((name, siblings, 0.75), (key.upper(), namesakes, 0.85)):
        if close := get_close_matches(word, choices, n=1, cutoff=cutoff):
            return choices[close[0]]
    ends = [one for one in namesakes.values() if one.upper().startswith(section)]
    return ends[0] if len(ends) == 1 else None
