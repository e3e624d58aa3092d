"""Text and codec tokens as one sequence, for a language model that speaks."""

import operator
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, SupportsIndex, cast

import numpy as np
from torch.utils.data import Dataset, Subset

from ttskit.corpus.selection import select_rows
from ttskit.datasets.prompts import EPOCH, Prompts, during, refuse_outer_selection
from ttskit.datasets.tokens import TokenTTSDataset
from ttskit.errors import DataError, check_choice
from ttskit.fields import (
    PAD_VALUES,
    Columns,
    Field,
    HasSource,
    Item,
    MapDataset,
    Source,
    plain,
    with_padding,
)
from ttskit.items import check_tables, stored_array
from ttskit.store.store import Store, source_of

_IGNORED = int(PAD_VALUES["targets"])
_UNKNOWN = ("", "None", "nan")
_SAMPLE = 128  # clips that are read to find the codebooks' number and size
_Flat = tuple[np.ndarray, list[int]]  # some clips' int64 values end to end, and each one's steps
_SCHEMA = {
    "id": Field("json"),
    "tokens": Field("array", "int64", axis="tokens"),
    "targets": Field("array", "int64", axis="tokens"),
    "prompt_id": Field("json"),
}


class SpeechLMDataset(Dataset[Item], HasSource):
    """Items of `id`, `tokens` (N,) and `targets` (N,), from a store or a `TokenTTSDataset`.

    A clip becomes `bos`, its text, `sep`, its codes frame by frame, and `eos`. `targets` holds the
    next id where that is one of the clip's codes or its `eos`, and otherwise -100 (no loss).

    Code c of codebook k has the id `offset + k * codebook_size + c`. By default the vocabulary is
    the text's `text_size` ids, then the codes, then `bos`, `sep` and `eos`; and `codebook_size` is
    the next power of two above the codes of 128 clips. Set these to fit a pretrained model.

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
        bos: int | None = None,
        sep: int | None = None,
        eos: int | None = None,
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
        self._store, self._epoch = store, 0
        source = source_of(store)
        self._rows = source.locate(rows) if source else rows  # in the whole store
        self._tokenizer = store.tokenizer
        self._set_vocabulary(text_size, codebook_size, offset, [bos, sep, eos])

        frames = store.lengths("codes")[rows]
        self._lengths = frames * self.codebooks + store.lengths("tokens")[rows] + 3
        self.fields = ("id", "tokens", "targets") + ("prompt_id",) * bool(prompt_by)
        ids = (
            f"offset={self.offset}, codebook_size={self.codebook_size}, bos={self.bos}, "
            f"sep={self.sep}, eos={self.eos}"
        )
        self._settings = f"{ids}, prompt_by={prompt_by!r}"
        symbols = tuple(self._tokenizer.symbols if self._tokenizer else ())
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

    def _read(self, name: str, rows: np.ndarray) -> list[Any]:
        """Return a field's values in rows of the whole store, whatever the selection."""
        if name == "id" and name not in self._store.fields:
            return rows.tolist()
        if isinstance(self._store, TokenTTSDataset):
            return [self._store._value(name, row) for row in rows.tolist()]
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

    def _set_vocabulary(
        self, text_size: int | None, size: int | None, offset: int | None, special: list[int | None]
    ) -> None:
        # Sizes are found from the whole store, so that the sides of a split agree.
        size = size or (self._store._size if isinstance(self._store, TokenTTSDataset) else None)
        whole = self._whole()
        sample = self._read("codes", whole[:1] if size else whole[:: -(-len(whole) // _SAMPLE)])
        if sample[0].dtype.kind not in "iu":
            raise DataError(f"The codes are {sample[0].dtype}. Store them as integers.")
        self.codebooks = int(np.prod(sample[0].shape[1:]))
        self.codebook_size = size or 1 << max(int(x.max(initial=0)) for x in sample).bit_length()
        if not text_size and self._tokenizer:
            text_size = len(self._tokenizer.symbols)
        if not text_size:
            text_size = 1 + max(ids.max(initial=0) for ids in self._scan("tokens", whole))
        self.text_size = operator.index(text_size)
        self.offset = self.text_size if offset is None else operator.index(offset)
        codes = range(self.offset, self.offset + self.codebooks * self.codebook_size)
        taken = [each + 1 for each in special if each is not None]
        fresh = iter(range(first := max(self.text_size, codes.stop, *taken), first + 3))
        ids = [next(fresh) if each is None else operator.index(each) for each in special]
        self.bos, self.sep, self.eos = ids
        if min(*ids, self.offset) < 0 or self.sep == self.eos or any(i in codes for i in ids):
            raise ValueError(
                f"bos, sep and eos are {ids}, and the codes take the ids {codes.start} to "
                f"{codes.stop - 1}. Use ids from 0 up, outside the codes; sep and eos must differ."
            )
        self.vocab_size = max(first, max(ids) + 1)
        self._shifts = np.array(codes[:: self.codebook_size])

    def _read_flat(self, name: str, rows: np.ndarray) -> _Flat:
        if not (source := source_of(self._store)):
            return _flatten(self._read(name, rows))
        pieces, lengths = source.mapped.whole.fetch(name, rows)
        return np.frombuffer(b"".join(pieces), source.schema[name].dtype).astype(np.int64), lengths

    def _join(self, texts: _Flat, codes: _Flat, names: Sequence[Any]) -> np.ndarray:
        """Return the ids of some clips, end to end."""
        count, text_size = self.codebooks, min(self.text_size, self.offset)
        if len(codes[0]) != count * sum(codes[1]):
            raise DataError(
                f"Not all of {list(names)} have {count} codebooks, as the first item does. "
                "Encode every clip alike."
            )
        _check_range(texts, 1, names, text_size, "text id", "text_size and offset")
        _check_range(codes, count, names, self.codebook_size, "code", "codebook_size")
        # Memoryviews are far quicker than arrays to slice and join.
        text, speech = texts[0].data, (codes[0].reshape(-1, count) + self._shifts).ravel().data
        bos, sep, eos = map(np.int64.tobytes, np.array([self.bos, self.sep, self.eos], np.int64))
        parts: list[Any] = []
        for tokens, frames in zip(texts[1], codes[1]):
            parts += [bos, text[:tokens], sep, speech[: frames * count], eos]
            text, speech = text[tokens:], speech[frames * count :]
        return np.frombuffer(bytearray().join(parts), np.int64)

    def _sequences(self, items: np.ndarray, epoch: int) -> dict[str, tuple[Any, ...]]:
        """Return every field of some items, with one epoch's prompts. Ids come as memoryviews."""
        clips, prompted = items, [False] * len(items)
        if self._prompts:
            pairs = np.stack([self._prompts.choose(items, epoch), items], axis=1)
            clips, prompted = pairs[pairs >= 0], (pairs[:, 0] >= 0).tolist()
        rows = self._rows[clips]
        names, codes = self._read("id", rows), self._read_flat("codes", rows)
        ids = self._join(self._read_flat("tokens", rows), codes, names)
        learnt, ends = ids.copy(), [0, *accumulate(self._lengths[clips].tolist())]
        inputs, targets, found, first = ids.data, learnt.data, [], 0  # an item's first clip
        for has_prompt in prompted:
            own = first + has_prompt
            start, stop = ends[first], ends[own + 1]
            learnt[start : stop - codes[1][own] * self.codebooks - 1] = _IGNORED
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

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        with during(getattr(indices, "epoch", EPOCH.get(self._epoch))):  # see `Indices`
            return [self[index] for index in indices]

    def set_epoch(self, epoch: int) -> None:
        """Choose the prompts of `data[i]`. A `Loader` or `BucketSampler` uses its own epoch."""
        self._epoch = operator.index(epoch)

    def lengths(self, field: str) -> np.ndarray:
        """Return int64 (items,): each item's length, with the longest prompt that it can get."""
        check_choice("field", field, ("tokens", "targets"))
        return self._lengths - 1 + (self._prompts.longest if self._prompts else 0)

    @property
    def fingerprint(self) -> str:
        """The store's fingerprint, if it has one, and the settings of the ids and the prompts."""
        return f"{getattr(self._store, 'fingerprint', '')} ({self._settings})".strip()

    def encode(self, text: Any, *, prompt: Mapping[str, Any] | None = None) -> np.ndarray:
        """Return the int64 ids (N,) to pass to `generate`, for `text`: a string, or its token ids.

        `prompt` is an item of a store. The model will imitate its voice.
        """
        if isinstance(text, str):
            recipe = getattr(self._store, "recipe", None)
            if self._tokenizer is None or (recipe and recipe["text"]["g2p"]):
                raise ValueError(
                    "This store has no ttskit tokenizer. Pass the text's ids, from your tokenizer."
                )
            text = self._tokenizer.encode(text)
        texts, codes = [plain(text)], [np.zeros((0, self.codebooks), np.int64)]
        if prompt is not None:
            if "codes" not in prompt:
                raise ValueError("prompt= takes an item of the store, with its tokens and codes.")
            check_tables(prompt, {("tokens", "text.symbols"): self._tables["text.symbols"]})
            texts.insert(0, plain(prompt["tokens"]))
            codes.insert(0, plain(prompt["codes"]))
        return self._join(_flatten(texts), _flatten(codes), ["prompt", "text"][-len(texts) :])[:-1]

    def decode(self, ids: Any) -> np.ndarray:
        """Return the int64 codes (T, K) in generated ids (N,), from the last `sep` to `eos`.

        Either may be missing. If the ids stop in the middle of a frame, that frame is dropped.
        """
        ids = np.asarray(plain(ids), np.int64)
        if ids.ndim != 1:
            raise DataError(f"The ids have shape {ids.shape}. Decode one sequence at a time.")
        ids = ids[ids != _IGNORED]
        ids = ids[np.flatnonzero(ids == self.sep).max(initial=-1) + 1 :]
        ids = ids[: np.flatnonzero(ids == self.eos).min(initial=len(ids))]
        codes = ids[: len(ids) - len(ids) % self.codebooks].reshape(-1, self.codebooks)
        codes = codes - self._shifts
        for frame, k in np.argwhere((codes < 0) | (codes >= self.codebook_size))[:1]:
            raise DataError(
                f"Frame {frame} has id {codes[frame, k] + self._shifts[k]} for codebook {k}, whose "
                f"{self.codebook_size} ids start at {self._shifts[k]}. Train for longer, or allow "
                "only each codebook's own ids when generating."
            )
        return codes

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


def _flatten(arrays: Sequence[np.ndarray]) -> _Flat:
    return np.concatenate(arrays, axis=None).astype(np.int64), list(map(len, arrays))


def _check_range(flat: _Flat, step: int, names: Any, limit: int, kind: str, option: str) -> None:
    """Refuse values outside 0 to `limit` - 1. A clip has `step` of them for each of its steps."""
    unsigned = flat[0].view(np.uint64)  # which makes a negative value too large
    if unsigned.max(initial=0) >= limit:
        bad = int(np.argmax(unsigned >= limit))
        name = names[np.searchsorted(np.cumsum(flat[1]), bad // step, "right")]
        raise DataError(
            f"Id {name!r} has {kind} {flat[0][bad]}, not 0 to {limit - 1}. Set {option}."
        )
