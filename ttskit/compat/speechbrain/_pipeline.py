"""Items that are computed on access, and only as far as the output keys need."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from torch.utils.data import Dataset

Keys = Iterable[str] | Mapping[str, str] | None
_Item: Any = object
_Dataset: Any = Dataset
# SpeechBrain recognises datasets and items by their class, so ours derive from its where it runs.
if "speechbrain" in sys.modules or (find_spec("speechbrain") and find_spec("torchaudio")):
    with suppress(ImportError, OSError, AttributeError):  # as a mismatched torchaudio raises
        from speechbrain.dataio import dataset
        from speechbrain.utils import data_pipeline

        _Item, _Dataset = data_pipeline.DynamicItem, dataset.DynamicItemDataset


class DynamicItem(_Item):
    """A function with the keys that it takes and provides. It keeps no state between calls."""

    def __init__(self, func: Callable[..., Any], takes: Any = (), provides: Any = ()) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func = func
        self.takes = (takes,) if isinstance(takes, str) else tuple(takes or ())
        self.provides = (provides,) if isinstance(provides, str) else tuple(provides or ())

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def next_provides(self) -> list[Any]:
        """Return the keys that SpeechBrain's pipeline zips with the result of one call."""
        if not all(isinstance(key, str) for key in self.provides):
            raise TypeError("For a yield of several keys, use SpeechBrain's own @provides.")
        # It takes the result whole if there is one key, so a generator gets a spare one.
        return [*self.provides, *[None] * inspect.isgeneratorfunction(self.func)]

    def __reduce__(self) -> Any:
        # A decorated function has lost its name to this object, so only this can be found by it.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return DynamicItem, (self.func, self.takes, self.provides)

    def _outputs(self, args: list[Any]) -> Iterator[tuple[str, Any]]:
        result = self.func(*args)
        if inspect.isgeneratorfunction(self.func):
            steps = zip(self.provides, result)
        else:
            steps = zip([self.provides[0] if len(self.provides) == 1 else self.provides], [result])
        for keys, value in steps:
            yield from [(keys, value)] if isinstance(keys, str) else zip(keys, value)


def _decorator(role: str, keys: tuple[Any, ...]) -> Callable[[Any], DynamicItem]:
    def decorate(func: Any) -> DynamicItem:
        item = func if isinstance(func, DynamicItem) else DynamicItem(func)
        if getattr(item, role):
            raise ValueError(f"@{role} was applied twice. Give it all its keys at once.")
        setattr(item, role, keys)
        return item

    return decorate


def takes(*argkeys: str) -> Callable[[Any], DynamicItem]:
    """Name the keys whose values a function receives, by position."""
    return _decorator("takes", argkeys)


def provides(*output_keys: Any) -> Callable[[Any], DynamicItem]:
    """Name what a function returns, or a generator yields; a list names the parts of a tuple."""
    return _decorator("provides", output_keys)


class DynamicItemDataset(_Dataset):
    """A dataset of `data`, from id to static values, that returns the output keys alone.

    >>> double = {"func": lambda x: 2 * x, "takes": "x", "provides": "y"}
    >>> DynamicItemDataset({"a": {"x": 4}}, [double], ["id", "y"])[0]
    {'id': 'a', 'y': 8}
    """

    def __init__(
        self,
        data: Mapping[Any, Mapping[str, Any]],
        dynamic_items: Iterable[Any] | None = None,
        output_keys: Keys = None,
    ) -> None:
        if any("id" in values for values in data.values()):
            raise ValueError("The key 'id' is supplied by the dataset. Rename that static key.")
        self.data, self.data_ids = data, list(data)
        self._providers: dict[str, DynamicItem] = {}
        for item in dynamic_items or ():
            self.add_dynamic_item(**item if isinstance(item, Mapping) else {"func": item})
        self.set_output_keys(output_keys)

    def add_dynamic_item(self, func: Any, takes: Any = None, provides: Any = None) -> None:
        """Add a decorated function, or a plain one with its keys."""
        if _Item is not object and isinstance(func, _Item) and not isinstance(func, DynamicItem):
            func = DynamicItem(func.func, func.takes, func.provides)  # by SpeechBrain's decorators
        if not isinstance(func, DynamicItem):
            func = DynamicItem(func, takes, provides)
        elif takes is not None or provides is not None:
            raise ValueError("A decorated function has its keys already. Pass it alone.")
        for keys in func.provides:
            self._providers.update(dict.fromkeys([keys] if isinstance(keys, str) else keys, func))

    def set_output_keys(self, keys: Keys) -> None:
        """Choose an item's keys: a list, or a dict from outer name to inner name."""
        self._keys = dict(keys) if isinstance(keys, Mapping) else {key: key for key in keys or ()}

    @contextmanager
    def output_keys_as(self, keys: Keys) -> Iterator["DynamicItemDataset"]:
        """Use other output keys inside a `with` block."""
        saved = self._keys
        self.set_output_keys(keys)
        try:
            yield self
        finally:
            self._keys = saved

    def __len__(self) -> int:
        return len(self.data_ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        values = {"id": self.data_ids[index], **self.data[self.data_ids[index]]}
        if unknown := [k for k in self._keys.values() if k not in values | self._providers]:
            raise KeyError(unknown[0])
        running: dict[DynamicItem, Iterator[tuple[str, Any]]] = {}
        return {outer: self._compute(key, values, running) for outer, key in self._keys.items()}

    def _compute(self, key: str, values: dict[str, Any], running: dict[DynamicItem, Any]) -> Any:
        while key not in values:
            item = self._providers.get(key)
            if item and item not in running:
                running[item] = item._outputs(
                    [self._compute(k, values, running) for k in item.takes]
                )
            if not item or not (output := next(running[item], None)):
                raise RuntimeError(f"Nothing provides {key!r}. Add it, or a function for it.")
            values.setdefault(*output)
        return values[key]
