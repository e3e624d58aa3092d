"""Text and codec tokens as one sequence, for a language model that speaks."""

import math
import operator
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, SupportsIndex, cast

import numpy as np
from torch.utils.data import Subset

from ttskit.corpus.selection import select_rows
from ttskit.datasets.base import EPOCH, EpochDataset
from ttskit.datasets.prompts import Prompts, refuse_outer_selection
from ttskit.datasets.tokens import TokenTTSDataset
from ttskit.errors import DataError, check_choice
from ttskit.fields import PAD_VALUES, Columns, Field, Item, MapDataset, Source, with_padding
from ttskit.items import stored_array
from ttskit.store.store import Store, source_of
from ttskit.text.speech_format import SETTINGS, Flat, Marker, SpeechFormat, flatten

_IGNORED = int(PAD_VALUES["targets"])
_UNKNOWN = ("", "None", "nan")
_SAMPLE = 128  # clips that are read to find the codebooks' number and size
_SCHEMA = {
    "id": Field("json"),
    "tokens": Field("array", "int64", axis="tokens"),
    "targets": Field("array", "int64", axis="tokens"),
    "prompt_id": Field("json"),
}


class SpeechLMDataset(EpochDataset):
    """Items of `id`, `tokens` (N,) and `targets` (N,), from a store or a `TokenTTSDataset`.

    A clip becomes `bos`, its text, `sep`, its codes frame by frame, and `eos`. `targets` holds the
    next id where that is one of the clip's codes or its `eos`, and otherwise -100 (no loss).

    `format` is the `SpeechFormat` that gives these ids. Without one, it is made from the store's
    tokenizer and the options from `text_size` to `code_token`; `codebook_size` is then by default
    the next power of two above the codes of 128 clips.

    With `prompt_by="speaker"`, each item starts with a prompt: another clip of that speaker, of at
    most `max_prompt_frames`. `prompt_id` names it. The choice depends only on `seed`, the epoch
    and the item. `unprompted` counts the items that have no such clip. Split the store before
    making the dataset, so that no validation clip is used as a prompt in training.

    >>> import ttskit as tk
    >>> store = tk.write_store("store", [{"id": "a", "tokens": [1, 2], "codes": [[0, 3], [2, 1]]}])
    >>> data = SpeechLMDataset(store, text_size=10, codebook_size=4)
    >>> data[0]["tokens"].tolist(), data[0]["targets"].tolist()
    ([18, 1, 2, 19, 10, 17, 12, 15], [-100, -100, -100, 10, 17, 12, 15, 20])
    >>> data.vocab_size, data.decode(data[0]["tokens"]).tolist()
    (21, [[0, 3], [2, 1]])
    """

    pad_values = PAD_VALUES

    def __init__(
        self,
        store: MapDataset,
        *,
        prompt_by: str | None = None,
        max_prompt_frames: int | None = None,
        seed: int = 0,
        text_size: int | None = None,
        codebook_size: int | None = None,
        offset: int | None = None,
        bos: Marker = None,
        sep: Marker = None,
        eos: Marker = None,
        code_token: str | None = None,
        format: SpeechFormat | None = None,
    ) -> None:
        rows = np.arange(len(store))
        while isinstance(store, Subset):
            whole = cast(MapDataset, store.dataset)
            rows, store = select_rows(store.indices, len(whole))[rows], whole
        if not isinstance(store, Store | TokenTTSDataset):
            raise TypeError(f"SpeechLMDataset takes a store or TokenTTSDataset, not {type(store)}.")
        if not len(rows):
            raise DataError("The dataset is empty. Check the selection or the split that made it.")
        for name in ("codes", "tokens", prompt_by or "codes"):
            if name not in store.fields:
                raise DataError(
                    f"The items have no field {name!r}, only {list(store.fields)}. Make the store "
                    "with prepare(text=..., codec=...), and give prompt_by one of its fields."
                )
        if max_prompt_frames is not None and not (prompt_by and max_prompt_frames >= 1):
            raise ValueError("max_prompt_frames must be 1 or more, and needs prompt_by=.")
        self._store, source = store, source_of(store)
        self._rows = source.locate(rows) if source else rows  # in the whole store
        options = {"text_size": text_size, "codebook_size": codebook_size, "offset": offset}
        given = options | {"bos": bos, "sep": sep, "eos": eos, "code_token": code_token}
        if format and any(value is not None for value in given.values()):
            raise ValueError(f"format= already holds {', '.join(given)}. Leave them out.")
        self.format = format or self._make_format(**given)
        symbols = tuple(store.tokenizer.symbols if store.tokenizer else ())
        known_symbols = self.format.tokenizer.symbols if self.format.tokenizer else symbols
        if any(map(operator.ne, symbols, known_symbols)):
            raise DataError(
                "The store's tokens come from another tokenizer than the format's. "
                "Prepare it with text=format.tokenizer."
            )

        frames = store.lengths("codes")[rows]
        markers = sum(map(np.size, (self.bos, self.sep, self.eos)))
        self._lengths = frames * self.codebooks + store.lengths("tokens")[rows] + markers
        self.fields = ("id", "tokens", "targets") + ("prompt_id",) * bool(prompt_by)
        ids = (
            f"offset={self.offset}, codebook_size={self.codebook_size}, bos={self.bos}, "
            f"sep={self.sep}, eos={self.eos}"
        )
        self._settings = f"{ids}, prompt_by={prompt_by!r}"
        self._tables = {"text.symbols": symbols, "vocabulary": (ids,)}
        self._prompts, self.unprompted = None, len(rows)
        if prompt_by:
            speakers, known = self._find_speakers(prompt_by)
            usable = known & (frames <= (max_prompt_frames or np.inf))
            self._prompts = Prompts(speakers, self._find_clips(), self._lengths, usable, seed)
            self._settings += f", max_prompt_frames={max_prompt_frames}, seed={seed}"
            self.unprompted = int((self._prompts.longest == 0).sum())
        if prompt_by and self.unprompted:
            warnings.warn(
                f"{self.unprompted:,} of {len(rows):,} items get no prompt: no other clip has "
                f"their {prompt_by}{' and fits max_prompt_frames' * bool(max_prompt_frames)}.",
                stacklevel=2,
            )

    def __getattr__(self, name: str) -> Any:
        if name in ("vocab_size", *SETTINGS):
            return getattr(self.format, name)
        raise AttributeError(f"This SpeechLMDataset has no attribute {name!r}")

    def _read(self, name: str, rows: np.ndarray) -> list[Any]:
        """Return a field's values in rows of the whole store, whatever the selection."""
        if name == "id" and name not in self._store.fields:
            return rows.tolist()
        if isinstance(self._store, TokenTTSDataset):
            return [self._store._value(name, row) for row in self._store._rows[rows].tolist()]
        values = self._store.__source__().mapped.whole.values(name, rows)
        return values if isinstance(values, list) else values.tolist()

    def _scan(self, name: str, rows: np.ndarray) -> Iterator[Any]:
        """Yield what `_read` returns, without holding it all in memory."""
        for start in range(0, len(rows), 4096):
            yield from self._read(name, rows[start : start + 4096])

    def _whole(self) -> np.ndarray:
        source = source_of(self._store)
        return np.arange(len(source.mapped.digests if source else self._store))

    def _find_speakers(self, by: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a number for each item's label, and whether that label names anybody."""
        fields, source = self._store.fields, source_of(self._store)
        if by in ("speaker_id", "language_id") and by.removesuffix("_id") in fields:
            by = by.removesuffix("_id")  # an id does not show that its name is empty
        labels = [str(label) for label in self._read(by, self._rows)]
        known = np.array([label not in _UNKNOWN for label in labels])
        if not known.any():  # a single corpus that names no speaker is taken to have one
            names = [by, "source"] if "source" in fields else [by]
            alike = all(len(set(map(str, self._scan(n, self._whole())))) == 1 for n in names)
            known[:] = alike and not (source and len(source.mapped.folders) > 1)
        return _number(labels), known

    def _find_clips(self) -> np.ndarray:
        """Return a row for each item, the same for all the copies of a clip.

        Copies have the same span of one file, or the same tokens and codes. In a store without
        audio, different ids are different clips.
        """
        rows, fields = self._rows, self._store.fields
        span = [name for name in ("audio", "start", "end") if name in fields and "audio" in fields]
        named = [self._scan("id", rows)] if "id" in fields and not span else []
        tokens = (hash(each.tobytes()) for each in self._scan("tokens", rows))
        alike = _number(zip(tokens, self._lengths.tolist(), *(map(str, x) for x in named)))
        suspects = np.flatnonzero(np.bincount(alike)[alike] > 1)  # only their codes are read
        codes = (hash(each.tobytes()) for each in self._scan("codes", rows[suspects]))
        alike[suspects] = suspects[_number(zip(alike[suspects].tolist(), codes))]
        if span:
            spans = zip(*(map(str, self._scan(name, rows)) for name in span))
            same = _number(n if key[0] in _UNKNOWN else key for n, key in enumerate(spans))
            alike = same[alike[same]]
        return rows[alike]

    def _make_format(self, text_size: Any, codebook_size: Any, **options: Any) -> SpeechFormat:
        # Sizes are found from the whole store, so that the sides of a split agree.
        store, whole = self._store, self._whole()
        size = codebook_size or (store._size if isinstance(store, TokenTTSDataset) else None)
        sample = self._read("codes", whole[:1] if size else whole[:: -(-len(whole) // _SAMPLE)])
        if sample[0].dtype.kind not in "iu":
            raise DataError(f"The codes are {sample[0].dtype}. Store them as integers.")
        if not (size or options["code_token"]):
            size = 1 << max(int(codes.max(initial=0)) for codes in sample).bit_length()
        if not (text_size or store.tokenizer):
            parts = np.array_split(whole, len(whole) // 4096 + 1)
            text_size = 1 + max(self._read_flat("tokens", rows)[0].max(initial=0) for rows in parts)
        options |= {"codebook_size": size, "text_size": text_size}
        return SpeechFormat(store.tokenizer, codebooks=math.prod(sample[0].shape[1:]), **options)

    def _read_flat(self, name: str, rows: np.ndarray) -> Flat:
        if not (source := source_of(self._store)):
            return flatten(self._read(name, rows))
        pieces, lengths = source.mapped.whole.fetch(name, rows)
        return np.frombuffer(b"".join(pieces), source.schema[name].dtype).astype(np.int64), lengths

    def _sequences(self, items: np.ndarray, epoch: int) -> dict[str, tuple[Any, ...]]:
        """Return every field of some items, with one epoch's prompts. Ids come as memoryviews."""
        clips, prompted = items, [False] * len(items)
        if self._prompts:
            pairs = np.stack([self._prompts.choose(items, epoch), items], axis=1)
            clips, prompted = pairs[pairs >= 0], (pairs[:, 0] >= 0).tolist()
        rows = self._rows[clips]
        names, codes = self._read("id", rows), self._read_flat("codes", rows)
        ids = self.format.join(self._read_flat("tokens", rows), codes, names)
        learnt, ends = ids.copy(), [0, *accumulate(self._lengths[clips].tolist())]
        inputs, targets, found, first = ids.data, learnt.data, [], 0  # an item's first clip
        codebooks, ending = self.format.codebooks, np.size(self.format.eos)
        for has_prompt in prompted:
            own = first + has_prompt
            start, stop = ends[first], ends[own + 1]
            learnt[start : stop - codes[1][own] * codebooks - ending] = _IGNORED
            prompt = names[first] if has_prompt else None
            found.append((names[own], inputs[start : stop - 1], targets[start + 1 : stop], prompt))
            first = own + 1
        return dict(zip(_SCHEMA, zip(*found)))

    def __source__(self) -> Source | None:
        return _Sequences(self) if type(self).__getitem__ is SpeechLMDataset.__getitem__ else None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Item:
        if not isinstance(index, SupportsIndex) or np.ndim(index):
            raise TypeError(f"Give one index, not {index!r:.40}. Select from the store instead.")
        if self._prompts:
            refuse_outer_selection()
        rows = select_rows([int(index)], len(self))
        columns = self._sequences(rows, EPOCH.get(self._epoch))
        item = {name: columns[name][0] for name in self.fields}
        for name in ("tokens", "targets"):
            item[name] = stored_array(np.asarray(item[name]), np.int64, {}, name, self._tables)
        return item

    def lengths(self, field: str) -> np.ndarray:
        """Return int64 (items,): each item's length, with the longest prompt that it can get."""
        check_choice("field", field, ("tokens", "targets"))
        return self._lengths - 1 + (self._prompts.longest if self._prompts else 0)

    @property
    def fingerprint(self) -> str:
        """The store's fingerprint, if it has one, and the settings of the ids and the prompts."""
        return f"{getattr(self._store, 'fingerprint', '')} ({self._settings})".strip()

    def encode(self, text: Any, *, prompt: Mapping[str, Any] | None = None) -> np.ndarray:
        """Return the ids (N,) to pass to `generate`, as `format.encode` does."""
        return self.format.encode(text, prompt=prompt)

    def decode(self, ids: Any) -> np.ndarray:
        """Return the codes (T, K) in generated ids (N,), as `format.decode` does."""
        return self.format.decode(ids)

    def __repr__(self) -> str:
        prompts = f", {self.unprompted:,} without a prompt" if self._prompts else ""
        return (
            f"<SpeechLMDataset: {len(self):,} items{prompts}, {self.codebooks} codebooks of "
            f"{self.codebook_size:,}, {self.vocab_size:,} ids>"
        )


class _Sequences(Source):
    """A `SpeechLMDataset` as a source, which makes a whole batch's sequences at once."""

    def __init__(self, data: SpeechLMDataset) -> None:
        self._data = data
        schema = with_padding(_SCHEMA, {**PAD_VALUES, **data.pad_values})
        self.schema = {name: schema[name] for name in data.fields}

    def lengths(self, name: str) -> np.ndarray:
        return self._data.lengths(name)

    def read(self, rows: np.ndarray, names: Sequence[str], epoch: int = 0) -> Columns:
        found = self._data._sequences(rows, epoch)
        columns: dict[str, Any] = {name: list(found[name]) for name in names}
        for name in columns.keys() & {"tokens", "targets"}:
            columns[name] = [ids.cast("B") for ids in found[name]], list(map(len, found[name]))
        return self.schema, columns


def _number(keys: Iterable[Hashable]) -> np.ndarray:
    """Return for each key the place where it first occurs."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, place) for place, key in enumerate(keys)], np.int64)
