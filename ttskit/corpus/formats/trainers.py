"""The lists that other people's trainers read, and the limits of each trainer."""

import csv
import io
import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ttskit.corpus.formats import speakers
from ttskit.corpus.table import Utterances, where
from ttskit.errors import DataError, located
from ttskit.text.espeak import find_voice, split_phonemes
from ttskit.text.languages import match_language

# StyleTTS2's table of symbols. It drops any other from a text.
_STYLETTS2 = set(
    string.ascii_letters + ";:,.!?¡¿—…\"«»“” '\u0329ˈˌːˑʼʴʰʱʲʷˠˤ˞↓↑→↗↘"
    "ɑɐɒæɓʙβɔɕçɗɖðʤəɘɚɛɜɝɞɟʄɡɠɢʛɦɧħɥʜɨɪʝɭɬɫɮʟɱɯɰŋɳɲɴøɵɸθœɶʘɹɺɾɻʀʁɽʂʃʈʧʉʊʋⱱʌɣɤʍχʎʏʑʐʒʔʡʕʢǀǁǂǃᵻ"
)


def _styletts2_ipa(text: str, language: str) -> str:
    ipa = "".join(split_phonemes(text, find_voice(language), _STYLETTS2))
    if lacking := [f"{c!r} (U+{ord(c):04X})" for c in sorted(set(ipa) - _STYLETTS2)]:
        fix = "Reword the text, or leave the row out"
        raise DataError(f"StyleTTS2 has no symbol for {', '.join(lacking)} in {ipa!r}. {fix}.")
    return ipa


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

    def render(self, corpus: Utterances, folder: Path) -> tuple[list[str], dict[str, int]]:
        """Return a line for each row, and the speakers' numbers if the lines hold those."""
        lines, several = [], len(set(corpus["speaker"])) > 1
        names = [name.strip("[]") for name in self.cells.split() if several or name[0] != "["]
        numbers = speakers.number(corpus, folder) if "number" in names else {}
        makers = {
            "file": lambda row: Path(row["audio"]).relative_to(folder).as_posix(),
            "path": lambda row: row["audio"],
            "text": lambda row: row["text"],
            "ipa": lambda row: _styletts2_ipa(row["text"], self.check_language(row["language"])),
            "speaker": lambda row: row["speaker"] or "speaker",
            "number": lambda row: str(numbers[row["speaker"]]),
            "language": lambda row: self.check_language(row["language"]),
        }
        for i, row in enumerate(corpus):
            with located(where(corpus, i)):
                cells = [makers[name](row) for name in names]
                if found := re.search(r"[\r\n]" if self.quoted else r"[|\r\n]", "".join(cells)):
                    raise DataError(f"{self.name}'s list cannot hold {found[0]!r}. Remove it.")
            if self.quoted:
                csv.writer(line := io.StringIO(), delimiter="|", lineterminator="").writerow(cells)
            lines.append(line.getvalue() if self.quoted else "|".join(cells))
        return lines, numbers

    def misfits(self, corpus: Utterances, lines: list[str], seconds: np.ndarray) -> Iterator[str]:
        """Yield a warning for each of the trainer's limits that some clips exceed."""
        texts = [line.split("|")[1] for line in lines] if "ipa" in self.cells else corpus["text"]
        letters = np.array([len(text.strip()) for text in texts])
        (low, high), most = self.seconds, self.characters
        for beyond, what, fix in (
            (seconds < low, f"under {low:g} s", "Leave them out"),
            (seconds > high, f"over {high:.3g} s", "Cut them shorter with tk.segment"),
            (letters > most, f"over {most:g} characters", "Cut them shorter with tk.segment"),
            (letters == 0, "with no text", "Type it, or use tk.transcribe"),
        ):
            if ids := corpus["id"][beyond].tolist():
                named = ", ".join(map(repr, ids[:20])) + ", ..." * (len(ids) > 20)
                yield f"{self.name} cannot use exported clips {what}: {len(ids)} ({named}). {fix}."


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
        "StyleTTS2",
        ("train_list.txt", "val_list.txt"),
        24_000,
        "file ipa number",
        seconds=(0.6, np.inf),
        characters=510,  # of IPA: it adds two tokens, and its text encoder takes 512
    ),
    "gpt_sovits": Trainer(
        "GPT-SoVITS",
        ("train.list",),
        32_000,
        "path speaker language text",
        seconds=(0.6, 38),
        languages=("zh", "ja", "en", "ko", "yue"),
    ),
}
