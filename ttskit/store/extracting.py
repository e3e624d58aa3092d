"""From rows of a corpus to a shard of features. This is the part that a cluster runs."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ttskit.batching.collators import Item, plain
from ttskit.corpus import audio
from ttskit.errors import DataError
from ttskit.features import mel, prosody
from ttskit.store import shards
from ttskit.store.writing import find_fields

_CODEC_BATCH = 16  # clips


@dataclass(frozen=True)
class Row:
    """What is known of an item before its audio is read."""

    item: Item
    source: str  # a hash of all that the item is made from
    where: str  # for errors
    symbols: Sequence[str]
    timing: Any


@dataclass(frozen=True)
class Extractor:
    """Which features to compute, and how."""

    mel: mel.MelConfig | None
    sample_rate: int | None
    dtype: str
    pitch: bool
    energy: bool
    wave: bool
    codec: Any
    durations: str | None  # the version of their source
    json_columns: tuple[str, ...]  # those of the corpus that are no string, number or array
    skip: bool

    def recipe(self) -> dict[str, Any]:
        """Return the part of the recipe that concerns the audio."""
        versions = {
            "mel": self.mel and mel.VERSION,
            "pitch": self.pitch and prosody.VERSION,
            "energy": self.energy and prosody.VERSION,
            "wave": self.wave and 1,
            "codes": self.codec is not None and str(getattr(self.codec, "cache_key", "") or "?"),
            "durations": self.durations,
        }
        return {
            "mel": self.mel and asdict(self.mel),
            "sample_rate": self.sample_rate,
            "dtype": self.dtype,
            "extractors": {name: version for name, version in versions.items() if version},
        }

    def bytes_per_second(self) -> float:
        """Estimate the disk space that a second of audio takes."""
        size = np.dtype(self.dtype).itemsize
        total = 200.0 + self.wave * 4 * (self.sample_rate or 0) + (self.codec is not None) * 1200
        if self.mel:
            frame = self.mel.n_mels * size + 4 * (self.pitch + self.energy)
            total += frame * self.mel.sample_rate / self.mel.hop_length
        return total

    def bytes_held_per_second(self) -> float:
        """Estimate the memory that a second takes until its shard is written."""
        return self.bytes_per_second() + 4 * getattr(self.codec, "sample_rate", 0)

    def extract(self, row: Row) -> Item | DataError:
        """Return a row's item, or its fault. `codes` holds the codec's input for now."""
        try:
            return row.item | self._features(row)
        except DataError as error:
            return DataError(f"{row.where}: {error}")

    def _features(self, row: Row) -> Item:
        times = {key: row.item.get(key, np.nan) for key in ("start", "end")}
        times = {key: value for key, value in times.items() if not np.isnan(value)}
        recorded, rate = audio.load(row.item["audio"], **times)
        if not recorded.any():
            raise DataError(f"{row.item['audio']} is silent. Record it again, or remove the row.")
        found: Item = {"seconds": len(recorded) / rate}
        wave = audio.resample(recorded, rate, self.sample_rate or rate)
        if self.mel:
            features = mel.log_mel(wave, self.mel.sample_rate, mel=self.mel)
            found["mel"] = features.astype(self.dtype, copy=False)
            if self.pitch:
                found["pitch"] = prosody.pitch(wave, self.mel)
            if self.energy:
                found["energy"] = prosody.energy(wave, self.mel)
            if row.timing is not None:
                found["durations"] = frames = row.timing.frames(list(row.symbols), wave, self.mel)
                for name in (name for name in ("pitch", "energy") if name in found):
                    means = prosody.token_means(found[name], frames, skip_zeros=name == "pitch")
                    found[f"token_{name}"] = means
        if self.wave:
            found["wave"] = wave
        if self.codec is not None:
            found["codes"] = audio.resample(recorded, rate, self.codec.sample_rate)
        return found

    def write(
        self, folder: Path, rows: Sequence[Row], results: Iterable[Item | DataError] | None = None
    ) -> tuple[str | None, list[str]]:
        """Write the rows' shard. Return its name, and the faults of the rows left out."""
        kept, faults = [], []
        for row, result in zip(rows, map(self.extract, rows) if results is None else results):
            if not isinstance(result, DataError):
                kept.append((row, result))
            elif self.skip:
                faults.append(str(result))
            else:
                raise result
        if not kept:
            return None, faults
        if self.codec is not None:
            by_length = sorted(kept, key=lambda pair: len(pair[1]["codes"]))  # a codec may pad
            for first in range(0, len(kept), _CODEC_BATCH):
                self._encode(by_length[first : first + _CODEC_BATCH])
        fields = find_fields(kept[0][1])
        fields |= {name: {"kind": "json"} for name in self.json_columns}
        items = [shards.check_item(item, n, fields, {}) for n, (_, item) in enumerate(kept)]
        return shards.write_shard(folder, items, fields, [row.source for row, _ in kept]), faults

    def _encode(self, pairs: Sequence[tuple[Row, Item]]) -> None:
        results = self.codec([item["codes"] for _, item in pairs])
        if len(results) != len(pairs):
            raise DataError(f"The codec gave {len(results)} arrays for {len(pairs)} waves.")
        size = getattr(self.codec, "codebook_size", None) or np.inf
        for (row, item), result in zip(pairs, results):
            codes = np.asarray(plain(result))
            if codes.ndim != 2 or codes.dtype.kind not in "iu" or not codes.size:
                raise DataError(
                    f"{row.where}: the codec gave {codes.dtype} of shape {codes.shape}. "
                    "It must give integers of shape (frames, codebooks)."
                )
            if (bad := codes[(codes < 0) | (codes >= size)]).size:
                raise DataError(f"{row.where}: code {bad[0]} is outside a codebook of {size}.")
            item["codes"] = codes
