"""How the kit reports bad data and missing extras."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class DataError(ValueError):
    """Bad data. The message names the file, the line or id, the cause and the fix."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Start the message of any `DataError` from inside with a file and a line."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{where}: {error}") from None


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        name = package or module
        raise ModuleNotFoundError(f"{purpose} needs {name}: pip install {name}") from error


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    """Refuse an option's value unless it is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use {', '.join(map(repr, choices))}.")
