"""Any stretch of a corpus's clips, at any sample rate, read from the audio where it lies."""

import hashlib
import math
import os

import numpy as np

from ttskit.audio import AudioError, decoding, source_file
from ttskit.audio.decoders import sound_file
from ttskit.corpus import Corpus, read_corpus
from ttskit.corpus.table import at_row
from ttskit.errors import DataError
from ttskit.files import StrPath

_MARGIN = 256  # samples at the lower rate, which is further than the resampler's filter reaches
_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def as_corpus(corpus: Corpus | StrPath) -> Corpus:
    corpus = corpus if isinstance(corpus, Corpus) else read_corpus(corpus, text=False)
    if not len(corpus):
        raise DataError("The corpus is empty. Check the selection or the split that made it.")
    return corpus


def draw_places(ids: list[str], seed: int, epoch: int) -> np.ndarray:
    """Return a random int64 for each clip, whatever other clips there are and on any machine."""
    hashes = (hashlib.blake2b(f"{seed} {epoch} {id!a}".encode(), digest_size=8) for id in ids)
    return np.frombuffer(b"".join(each.digest() for each in hashes), "<i8")


class Crops:
    """Reads each file's header once. `spans` then holds each clip's first sample, size and rate."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self._sources = corpus, corpus["audio"]
        headers, shortcuts = zip(*corpus._ask_files(decoding.locate_samples))
        total, rates, _ = np.array(headers, np.int64).T
        start, end = np.nan_to_num(corpus["start"]), corpus["end"]
        first, last = np.rint(start * rates), np.fmin(np.rint(end * rates), total)
        for row in np.flatnonzero((first >= last) | (end > total / rates + decoding.OVERRUN)):
            corpus.load_audio(int(row))  # raises, and says what is wrong with the segment
        self.spans = np.stack([first, last - first, rates], axis=1).astype(np.int64)
        self._shortcuts = np.array(shortcuts, np.int64)

    def lengths(self, rate: int, rows: int | np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the clips' samples at `rate`."""
        _, sizes, rates = self.spans[rows].T
        return (2 * sizes * rate + rates) // (2 * rates)

    def read(self, row: int, rate: int, start: int, out: np.ndarray) -> np.ndarray:
        """Fill float32 `out` with the resampled clip from its sample `start`, and return it."""
        first, size, own = self.spans[row].tolist()
        if own == rate:
            return self._decode(row, first + start, out)
        # Begin at an instant where both rates have a sample, so that the crop is not shifted.
        instants, margin = math.gcd(own, rate), _MARGIN / min(own, rate)
        instant = max(int((start / rate - margin) * instants), 0)
        begin, skip = instant * own // instants, start - instant * rate // instants
        end = min(int(((start + len(out)) / rate + margin) * own), size)
        wave = self._decode(row, first + begin, np.empty(end - begin, np.float32))
        wave = decoding.resample(wave, own, rate)[skip : skip + len(out)]
        out[: len(wave)], out[len(wave) :] = wave, 0  # the resampler may round its length down
        return out

    def _decode(self, row: int, first: int, out: np.ndarray) -> np.ndarray:
        source, shortcut = self._sources[row], self._shortcuts.item(row)
        try:
            if not (shortcut and _read_directly(source_file(source), shortcut, first, out)):
                out[:] = decoding.decode_samples(source, first, len(out)).mono()
        except AudioError as error:
            raise at_row(self.corpus, row, error) from None
        return out


def _read_directly(path: str, shortcut: int, first: int, out: np.ndarray) -> bool:
    """Fill `out` without checking the file again. If that fails, the full decoder will say why."""
    try:
        if shortcut == decoding.BY_PATH:
            with sound_file()(path) as sound:
                sound.seek(first)
                return sound.buffer_read_into(out, "float32") == len(out)
        file = os.open(path, _FLAGS)  # `open` would take half as long again
        try:
            os.lseek(file, shortcut + 2 * first, os.SEEK_SET)
            np.copyto(out, np.frombuffer(os.read(file, 2 * len(out)), "<i2", len(out)))
        finally:
            os.close(file)
    except (OSError, RuntimeError, ValueError):
        return False
    out *= 2**-15
    return True
