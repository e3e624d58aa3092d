"""FastSpeech's folder: `train.txt`, numbered mels and numbered alignments."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ttskit.datasets.base import FileDataset, load_array
from ttskit.errors import DataError
from ttskit.fields import Item
from ttskit.files import StrPath, read_lines
from ttskit.text.english import text_to_sequence


class Line(NamedTuple):
    """A line of `train.txt`. Mels count from 1 and alignments from 0."""

    where: str
    number: int
    frames: str
    text: str

    @property
    def id(self) -> str:
        return f"ljspeech-mel-{self.number:05d}"

    def load_mel(self, folder: StrPath) -> np.ndarray:
        return load_array(os.path.join(folder, f"{self.id}.npy"), self.where)

    def load_durations(self, folder: StrPath, tokens: int) -> np.ndarray:
        durations = load_array(path := os.path.join(folder, f"{self.number - 1}.npy"), self.where)
        if durations.shape != (tokens,):
            raise DataError(
                f"{self.where}: {path} holds durations of shape {durations.shape} for {tokens} "
                "tokens. Check its number (they count from 0), the text and the cleaners."
            )
        if durations.dtype.kind not in "iuf" or (durations < 0).any() or (durations % 1).any():
            raise DataError(
                f"{self.where}: {path} holds {np.unique(durations)[:4]}... Durations must be whole "
                "numbers of frames, 0 or more."
            )
        return durations


def read_train_text(path: StrPath, encoding: str | None = None) -> list[Line]:
    """Return the lines that are not blank, numbered by the mel they name, else by position."""
    lines: list[Line] = []
    for number, line in read_lines(path, encoding=encoding):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        if len(parts := line.split("|", 2)) < 3:
            raise DataError(f"{where}: {len(parts)} of 3 fields. Write mel file|frames|text.")
        named = re.fullmatch(r"ljspeech-mel-([0-9]{1,9})\.npy", parts[0].strip())
        lines.append(Line(where, int(named[1]) if named else len(lines) + 1, *parts[1:]))
    return lines


class FastSpeechDataset(FileDataset):
    """Items of `id`, `text`, `tokens` (N,), `mel` (T, C) and, given `alignments`, `durations` (N,).

    `folder` holds `train.txt` and the mels; `alignments` is the folder of `0.npy`, `1.npy` and so
    on. Tokens have FastSpeech's own ids, so that its durations fit. As in FastSpeech, characters
    that are not in its symbol table are dropped. Entries over either limit are left out, with a
    warning, and listed in `skipped`.

    >>> np.save("ljspeech-mel-00001.npy", np.zeros((5, 80), np.float32))
    >>> np.savetxt("train.txt", ["ljspeech-mel-00001.npy|5|Hi."], "%s")
    >>> item = FastSpeechDataset(".")[0]
    >>> item["tokens"], item["mel"].shape
    (array([45, 46,  7]), (5, 80))
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        alignments: StrPath | None = None,
        cleaners: str | Sequence[str] = "english_cleaners",
        max_item_frames: int | None = None,
        max_item_tokens: int | None = None,
        encoding: str | None = None,
    ) -> None:
        self._folder = os.path.abspath(folder)
        self._alignments = None if alignments is None else os.path.abspath(alignments)
        self._lines = read_train_text(path := os.path.join(folder, "train.txt"), encoding)
        self._tokens = [np.array(text_to_sequence(x.text, cleaners), np.uint8) for x in self._lines]
        self._warned = False
        for line, tokens in zip(self._lines, self._tokens):
            if not re.fullmatch("[0-9]{1,9}", line.frames.strip()):
                raise DataError(f"{line.where}: {line.frames!r:.40} is not a number of frames.")
            if not len(tokens) or not line.text.strip():
                raise DataError(f"{line.where}: no text is left after cleaning. Write its words.")
        counts = [len(tokens) for tokens in self._tokens]
        lengths = {"tokens": counts, "mel": [int(line.frames.strip()) for line in self._lines]}
        if alignments is not None:
            lengths["durations"] = counts
        self.fields = ("id", "text", *lengths)
        limits = {"mel": max_item_frames, "tokens": max_item_tokens}
        super().__init__(path, [line.id for line in self._lines], lengths, limits)

    def _load(self, row: int) -> Item:
        line, tokens = self._lines[row], self._tokens[row]
        mel = line.load_mel(self._folder)
        if mel.ndim != 2 or len(mel) != int(line.frames.strip()):
            raise DataError(
                f"{line.where}: {line.id}.npy has shape {mel.shape}, not ({line.frames}, bands). "
                "Check that the mels are numbered from 1, and that time is their first axis."
            )
        if mel.dtype.kind not in "iuf" or not np.isfinite(mel).all():
            raise DataError(f"{line.where}: {line.id}.npy is not finite. Compute it again.")
        item = {"text": line.text, "tokens": tokens, "mel": mel}
        if self._alignments is None:
            return item
        durations = line.load_durations(self._alignments, len(tokens)).astype(np.int64)
        if durations.sum() != len(mel) and not self._warned:
            self._warned = True
            warnings.warn(
                f"{line.where}: the durations sum to {durations.sum()}, but the mel has {len(mel)} "
                "frames, as in FastSpeech's first release. Such durations are left unchanged.",
                stacklevel=3,
            )
        return {**item, "durations": durations}
