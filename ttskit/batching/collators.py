"""From a list of items, or the columns that a source has read, to one padded batch."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from ttskit.batching.causal import check_packing, mark_items
from ttskit.batching.transfer import pin, send
from ttskit.datasets.sources import read_items
from ttskit.errors import DataError
from ttskit.fields import (
    PAD_VALUES,
    Columns,
    Field,
    Schema,
    find_axes,
    frame_field,
    own_source,
    padding_of,
    wide,
    with_padding,
)
from ttskit.store.mapped import SMALL
from ttskit.summaries import summary_html

_BYTE = np.dtype(np.uint8)
Allocate = Callable[[int, np.dtype[Any]], np.ndarray]


class Batch(dict[str, Any]):
    """A dict of padded tensors, with `x_lengths` (B,) beside each sequence `x` (B, T, ...).

    In a packed batch `x` is (1, N, ...), and item i is `x[0, x_offsets[i] : x_offsets[i + 1]]`.
    Masks, positions and stop targets are then (1, N), and start again with each item.

    >>> batch = collate([{"tokens": [7, 8, 9]}, {"tokens": [5]}])
    >>> batch.mask("tokens").tolist()
    [[True, True, True], [True, False, False]]
    >>> batch.positions("tokens").tolist()
    [[1, 2, 3], [1, 0, 0]]
    >>> batch.stop_targets().tolist()
    [[0.0, 0.0, 1.0], [1.0, 1.0, 1.0]]
    """

    _schema: Schema = {}  # of its source, for transforms

    def __getstate__(self) -> None:
        return None  # a pickle holds the items alone, as `torch.load(weights_only=True)` needs

    def mask(self, field: str) -> torch.Tensor:
        """Return bool (B, T): True where `field` holds real data, False on padding."""
        steps, lengths = self._steps(field)
        return steps <= lengths

    def positions(self, field: str) -> torch.Tensor:
        """Return int64 (B, T): 1, 2, 3 and so on along the real data, and 0 on padding."""
        steps, lengths = self._steps(field)
        return steps * (steps <= lengths)

    def stop_targets(self) -> torch.Tensor:
        """Return float32 (B, T): 1 from each row's last real frame on, and 0 before it."""
        steps, lengths = self._steps(frame_field(self) or "mel")
        return (steps >= lengths).float()

    def for_transformers(self, model: torch.nn.Module | None = None) -> dict[str, Any]:
        """Return the keyword arguments of a transformers causal language model, with its labels.

        They come from `tokens` and `targets`; without `targets`, every next token is predicted.
        Pass a packed batch's as they are: an attention mask or a cache makes its items leak.
        Pass `model` too, which is tested once and refused if it lets packed items see each other.

        >>> packed = collate([{"tokens": [7, 8, 9]}, {"tokens": [5, 6]}], pack=True)
        >>> inputs = packed.for_transformers()
        >>> inputs["position_ids"].tolist(), inputs["shift_labels"].tolist()
        ([[0, 1, 2, 0, 1]], [[8, 9, -100, 6, -100]])
        """
        tokens, targets, ignored = self["tokens"], self.get("targets"), int(PAD_VALUES["targets"])
        if targets is None and "targets" in self._schema:
            raise DataError("This batch was loaded without its targets. Add them to fields=.")
        if targets is None:
            targets = tokens.roll(-1, 1).masked_fill(torch.ge(*self._steps("tokens")), ignored)
        if targets.shape != tokens.shape:
            raise DataError(
                "targets must have the shape of tokens, and hold the next token of each."
            )
        inputs: dict[str, Any] = {"input_ids": tokens}
        if is_packed(self, "tokens"):
            check_packing(model)
            inputs |= mark_items(self["tokens_lengths"].tolist(), tokens.device)
        else:
            real = self.mask("tokens")
            inputs["attention_mask"], targets = real.long(), targets.where(real, ignored)
        # A model shifts `labels` back and so loses a row's last target; `shift_labels` keeps it.
        labels = torch.constant_pad_nd(targets, (1, -1), ignored)
        return inputs | {"labels": labels, "shift_labels": targets}

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return a new batch with its tensors on `device`."""
        return self._map(lambda tensor: send(tensor, device, non_blocking))

    def pin_memory(self) -> "Batch":
        """Return a new batch with its tensors in pinned memory."""
        return self._map(pin)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        changed = Batch({k: change(v) if torch.is_tensor(v) else v for k, v in self.items()})
        changed._schema = self._schema
        return changed

    def _sequences(self) -> list[str]:
        return [name for name in self if f"{name}_lengths" in self]

    def _steps(self, field: str) -> tuple[torch.Tensor, torch.Tensor]:
        if field not in self._sequences():
            raise KeyError(f"{field!r} is not among this batch's sequences, {self._sequences()}")
        lengths, width = self[f"{field}_lengths"], self[field].shape[1]
        if is_packed(self, field):
            item = torch.repeat_interleave(lengths, output_size=width)  # fails if they disagree
            starts = self[f"{field}_offsets"].index_select(0, item)
            steps = torch.arange(1, width + 1, device=lengths.device) - starts
            return steps[None], lengths.index_select(0, item)[None]
        problem = (
            f"{field}_lengths exceed axis 1 of {field}, {tuple(self[field].shape)}. Take the mask "
            "before transposing it, and shorten the lengths when you crop it."
        )
        if lengths.is_cuda:  # a test on the host would wait for the card
            torch._assert_async((lengths <= width).all(), problem)
        elif lengths.is_cpu and (lengths > width).any():
            raise ValueError(problem)
        return torch.arange(1, width + 1, device=lengths.device), lengths[:, None]

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(self[name].shape)}" for name in self._sequences())
        return f"Batch({', '.join([*shapes, f'{len(self)} keys'])})"

    def _repr_html_(self) -> str:
        rows = []
        for name, value in self.items():
            row = {"key": name, "type": type(value).__name__, "shape": "", "padding": ""}
            if torch.is_tensor(value):
                row.update(type=str(value.dtype)[6:], shape=str(tuple(value.shape)))
            if name in self._sequences():
                filled = self[f"{name}_lengths"].sum() / math.prod(value.shape[:2])
                row.update(padding=f"{1 - filled:.1%}" if filled <= 1 else "")
            rows.append(row)
        devices = sorted({f"on {v.device}" for v in self.values() if torch.is_tensor(v)})
        sizes = [f"{len(self[name + '_lengths'])} items" for name in self._sequences()[:1]]
        return summary_html("Batch", sizes + devices, rows)


def is_packed(batch: Mapping[str, Any], field: str) -> bool:
    """Tell whether a sequence's items lie end to end, in one row."""
    offsets = getattr(batch.get(f"{field}_offsets"), "shape", None)
    return offsets == (len(batch[f"{field}_lengths"]) + 1,)


def collate(
    items: Sequence[Mapping[str, Any]],
    *,
    pad_to: int = 1,
    pad_values: Mapping[str, float] | None = None,
    pack: bool = False,
) -> Batch:
    """Pad arrays on their first axis, stack numbers and list everything else.

    Integers become int64 and floats float32. `pad_to=4` pads the frames to a multiple of 4, for a
    reduction factor. A store's items are padded as the store says (a mel with silence), and others
    with 0, or -100 for `targets`; `pad_values={"mel": 0}` overrides either. `pack` lays the
    sequences end to end in one row instead. Fixed-size vectors then keep a row for each item.

    >>> items = [{"id": "a", "mel": np.ones((3, 80))}, {"id": "b", "mel": np.ones((2, 80))}]
    >>> batch = collate(items, pad_to=2)
    >>> batch["id"], batch["mel"].shape, batch["mel_lengths"]
    (['a', 'b'], torch.Size([2, 4, 80]), tensor([3, 2]))
    """
    if pad_to < 1:
        raise ValueError(f"pad_to={pad_to} must be 1 or more.")
    if pack and pad_to != 1:
        raise ValueError(f"pack=True adds no padding, so it cannot take pad_to={pad_to}.")
    if len(items) == 0:
        raise ValueError("Cannot collate an empty list of items.")
    source = own_source(items)
    columns = read_items(items, {})
    return pad_columns(columns, pad_to, pad_values, pack, source.empty if source else np.empty)


def pad_columns(
    columns: Columns,
    pad_to: int,
    pad_values: Mapping[str, float] | None,
    pack: bool,
    empty: Allocate = np.empty,
    widen: bool = True,
) -> Batch:
    """Return a batch of what a source has read. Without `widen`, float16 stays as it is."""
    batch, schema = Batch(), columns[0]
    batch._schema = schema = with_padding(schema, pad_values) if pad_values else schema
    main = pad_to > 1 and frame_field([name for name, f in schema.items() if f.kind == "array"])
    rounded = pad_to > 1 and (schema[main].axis if main else "frames")
    for name, values in columns[1].items():
        field = schema[name]
        if field.kind == "array":
            pieces, lengths = values
            width = round_up(max(lengths), pad_to) if field.axis == rounded else max(lengths)
            if pack and (field.axis or frame_field([name])):  # one row, which needs no padding
                pieces, width = [memoryview(b"".join(pieces))], sum(lengths)
                offsets = np.array([0, *accumulate(lengths)], np.int64)
                batch[f"{name}_offsets"] = torch.from_numpy(offsets)
            size = width * field.step_bytes
            flat = _pad(pieces, size, field.dtype, padding_of(name, field), empty)
            if widen or flat.dtype != np.float16:
                flat = _widen(flat, empty)
            batch[name] = torch.from_numpy(flat.reshape(len(pieces), width, *field.shape))
            batch.setdefault(f"{name}_lengths", torch.from_numpy(np.array(lengths, np.int64)))
        elif field.kind == "number":
            batch[name] = torch.from_numpy(values.astype(wide(values.dtype), copy=False))
        else:
            batch[name] = values
    return batch


def schema_of(batch: Batch) -> Schema:
    """Return the axis and padding of each sequence in a batch, with any added since collating."""
    schema = {name: batch._schema.get(name, Field()) for name in batch._sequences()}
    return find_axes(schema, lambda name: batch[f"{name}_lengths"].numpy(force=True))


def with_sequence(
    batch: Batch, name: str, values: torch.Tensor, lengths: torch.Tensor, field: Field
) -> Batch:
    """Return a batch with one more sequence, or a new one of that name, for later transforms."""
    changed = Batch({**batch, name: values, f"{name}_lengths": lengths})
    changed._schema = {**batch._schema, name: field}
    return changed


def _pad(
    pieces: list[Any] | np.ndarray, size: int, dtype: str | None, value: float, empty: Allocate
) -> np.ndarray:
    """Return buffers of `dtype` as one flat array, with each padded to `size` bytes."""
    if isinstance(pieces, np.ndarray) and pieces.shape[1] == size:  # the source filled a block
        return pieces.reshape(-1).view(np.dtype(dtype))
    small = size * len(pieces) <= SMALL
    stored, padding = _make_padding(dtype, value, size.bit_length(), small)
    if padding is None:  # such as -1 among unsigned codes: pad in the batch's type instead
        final = wide(stored)
        pieces = [np.frombuffer(p, stored).astype(final).view(np.uint8).data for p in pieces]
        return _pad(pieces, size // stored.itemsize * final.itemsize, final.name, value, empty)
    parts = [*pieces] * 2  # each piece, then its padding
    parts[::2], parts[1::2] = pieces, [padding[len(piece) : size] for piece in pieces]
    if small:
        return np.frombuffer(bytearray().join(parts), stored)
    flat = empty(size * len(pieces), _BYTE)
    return np.concatenate(parts, out=flat).view(stored)  # other threads can run during this copy


@functools.lru_cache(32)
def _make_padding(dtype: str | None, value: float, bits: int, small: bool) -> tuple[Any, Any]:
    """Return a stored type and 2 ** `bits` bytes of padding, or None if it cannot hold `value`."""
    stored = np.dtype(dtype)
    with np.errstate(all="ignore"):
        wanted = np.array(value).astype(wide(stored))
        filler = wanted.astype(stored)
    if filler != wanted and not math.isnan(filler):
        return stored, None
    padding = np.full(2**bits // stored.itemsize, filler).view(_BYTE)
    return stored, padding.tobytes() if small else padding


def _widen(flat: np.ndarray, empty: Allocate) -> np.ndarray:
    """Return an array in the type that its values have in a batch."""
    final, is_half = wide(flat.dtype), flat.dtype.char == "e"
    if (flat.nbytes <= SMALL and not is_half) or flat.dtype == final:
        return flat.astype(final, copy=False)
    widened = empty(len(flat), final)
    if is_half:  # torch uses the CPU's own conversion, and NumPy may not
        torch.from_numpy(widened).copy_(torch.from_numpy(flat))
    else:
        widened[:] = flat
    return widened


def round_up(length: int, step: int) -> int:
    return -(-int(length) // step) * step
