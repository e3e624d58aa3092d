"""The lists that other people's trainers read, and the limits of each trainer."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ttskit.corpus.formats import speakers
from ttskit.corpus.table import Utterances, where
from ttskit.errors import DataError, located
from ttskit.text.espeak import phonemize
from ttskit.text.languages import match_language


@dataclass(frozen=True)
class Trainer:
    """A trainer's list, whose cells are joined by `|`."""

    name: str
    files: tuple[str, ...]  # one list, or one for training and one for validation
    rate: int
    cells: str  # a cell in brackets is there only if the corpus has several speakers
    header: str = ""
    quoted: bool = False  # read by Python's csv, rather than split at each `|`
    seconds: tuple[float, float] = (0, np.inf)
    characters: float = np.inf
    languages: tuple[str, ...] = ()  # all that it reads, if its list names them

    def check_language(self, tag: str | None) -> str:
        """Return a language as the trainer spells it, or refuse one that is missing or unread."""
        if not tag and (self.languages or "ipa" in self.cells):
            fix = 'corpus.with_columns(language="en"), or --language en'
            raise DataError(f"{self.name} needs a language. Give one with {fix}.")
        found = match_language(tag or "", self.languages) if self.languages else tag or ""
        if found is None:
            raise DataError(f"{self.name} reads only {', '.join(self.languages)}, not {tag!r}.")
        return found


TRAINERS = {
    "piper": Trainer("Piper", ("metadata.csv",), 22_050, "file [speaker] text", quoted=True),
    "f5": Trainer(
        "F5-TTS", ("metadata.csv",), 24_000, "path text", "audio_file|text", True, (0.3, 30)
    ),
    "xtts": Trainer(
        "XTTS",
        ("metadata_train.csv", "metadata_eval.csv"),
        22_050,
        "file text speaker",
        "audio_file|text|speaker_name",
        quoted=True,
        seconds=(0.5, 255_995 / 22_050),
        characters=200,
    ),
    "styletts2": Trainer(
        "StyleTTS2", ("train_list.txt", "val_list.txt"), 24_000, "file ipa number"
    ),
    "gpt_sovits": Trainer(
        "GPT-SoVITS",
        ("train.list",),
        32_000,
        "path speaker language text",
        seconds=(0.6, 54),
        languages=("zh", "ja", "en", "ko", "yue"),
    ),
}


def render(corpus: Utterances, format: str, folder: Path) -> tuple[list[str], dict[str, int]]:
    """Return a line for each row, and the speakers' numbers if the lines hold those."""
    trainer, lines = TRAINERS[format], []
    several = len(set(corpus["speaker"])) > 1
    names = [name.strip("[]") for name in trainer.cells.split() if several or name[0] != "["]
    numbers = speakers.number(corpus, folder) if "number" in names else {}
    makers = {
        "file": lambda row: Path(row["audio"]).relative_to(folder).as_posix(),
        "path": lambda row: row["audio"],
        "text": lambda row: row["text"],
        "ipa": lambda row: phonemize(row["text"], trainer.check_language(row["language"])),
        "speaker": lambda row: row["speaker"] or "speaker",
        "number": lambda row: str(numbers[row["speaker"]]),
        "language": lambda row: trainer.check_language(row["language"]),
    }
    for i, row in enumerate(corpus):
        with located(where(corpus, i)):
            cells = [makers[name](row) for name in names]
            if found := re.search(r"[\r\n]" if trainer.quoted else r"[|\r\n]", "".join(cells)):
                raise DataError(f"format={format!r} cannot hold {found[0]!r}. Remove it.")
        if trainer.quoted:
            csv.writer(line := io.StringIO(), delimiter="|", lineterminator="").writerow(cells)
        lines.append(line.getvalue() if trainer.quoted else "|".join(cells))
    return lines, numbers


def find_misfits(corpus: Utterances, format: str, seconds: np.ndarray) -> Iterator[str]:
    """Yield a warning for each of a trainer's limits that some clips exceed."""
    trainer, letters = TRAINERS[format], np.array([len(text.strip()) for text in corpus["text"]])
    (low, high), most = trainer.seconds, trainer.characters
    for beyond, what, fix in (
        (seconds < low, f"under {low:g} s", "Leave them out"),
        (seconds > high, f"over {high:.3g} s", "Cut them shorter with tk.segment"),
        (letters > most, f"over {most:g} characters", "Cut them shorter with tk.segment"),
        (letters == 0, "with no text", "Type it, or use tk.transcribe"),
    ):
        if ids := corpus["id"][beyond].tolist():
            named = ", ".join(map(repr, ids[:20])) + ", ..." * (len(ids) > 20)
            yield f"{trainer.name} cannot use exported clips {what}: {len(ids)} ({named}). {fix}."
