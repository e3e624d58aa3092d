"""Comparing recipes: which settings differ, and whether the id tables agree."""

from collections.abc import Mapping
from typing import Any

Recipe = dict[str, Any]


def flatten(recipe: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dicts, under names such as "mel.hop_length"."""
    flat: dict[str, Any] = {}
    for key, value in recipe.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    flat.pop("text.fixed", None)  # whether a table may grow changes no id
    flat.pop("text.voices", None)  # nor do the languages of its rows
    return {name: value for name, value in flat.items() if value is not None}


def settings(recipe: Recipe) -> dict[str, Any]:
    """Return what a recipe fixes apart from its tables, which may grow."""
    return {name: value for name, value in flatten(recipe).items() if not _is_table(name)}


def differences(old: Recipe, new: Recipe) -> list[str]:
    """List what keeps two recipes apart. A table agrees with a longer one that starts with it."""
    before, after = flatten(old), flatten(new)
    found = []
    for name in before | after:
        a, b = before.get(name), after.get(name)
        if _is_table(name) and a and b:
            clashes = (
                f"{name}[{i}]: {x!r} and {y!r}" for i, (x, y) in enumerate(zip(a, b)) if x != y
            )
            found += list(clashes)[:1]
        elif a != b and (a == a or b == b) and not _is_table(name):  # NaN can be a pad value
            found.append(f"{name}: {a!r} and {b!r}")
    return found


def merge(first: Recipe, second: Recipe) -> Recipe:
    """Return the recipe that serves both of two that agree: the one with the longer tables."""
    merged = dict(first)
    for key, value in first.items():
        if isinstance(value, dict):
            merged[key] = merge(value, second.get(key) or {})
        elif isinstance(value, list):
            merged[key] = max(value, second.get(key) or [], key=len)
    if "voices" in first or "voices" in second:  # without them, a tokenizer has its own language
        each = (text.get("voices", [text.get("language")]) for text in (first, second))
        merged["voices"] = sorted(set().union(*each))
    return merged


def _is_table(name: str) -> bool:
    return name in ("speakers", "languages", "text.symbols")
