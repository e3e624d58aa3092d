"""What was recorded: the table of utterances, and the layouts that it is stored in."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ttskit.corpus.exporting import Export
from ttskit.corpus.formats import read, writers
from ttskit.corpus.formats.reading import Reading
from ttskit.corpus.formats.speakers import restore_names
from ttskit.corpus.table import Skipped, Utterances
from ttskit.files import StrPath, local_path

__all__ = ["Corpus", "Skipped", "read_corpus"]


class Corpus(Utterances):
    """Utterances: `id`, `audio`, `text`, `speaker`, `language`, `start`, `end` and more columns.

    Make one with `read_corpus`, or from an Arrow table, a DataFrame or a dict of columns.
    `speaker` and `language` are "" where unknown. `start` and `end` are seconds into the
    audio, and None (NaN in an array) for a whole file.

    >>> c = Corpus({"id": ["a", "b"], "audio": ["a.wav", "b.wav"], "text": ["One.", "Two."]})
    >>> c[c["id"] != "a"].with_columns(speaker="ann")[0]
    {'id': 'b', 'audio': '...b.wav', 'text': 'Two.', 'speaker': 'ann', 'language': '', ...}
    """

    def write(self, path: StrPath, *, format: str | None = None) -> Path:
        """Write a manifest to a file, or into a folder, and return its path.

        `format` is "csv", "xlsx", "parquet", "ljspeech", "filelist", "nemo" or "lhotse". By
        default it follows from the file's name, or is CSV. Rows that the format cannot hold raise
        `DataError`, and a warning names any columns that it leaves out.

        >>> Corpus({"audio": ["wavs/a.wav"], "text": ["One."]}).write(".", format="ljspeech").name
        'metadata.csv'
        """
        return writers.write(self, local_path(path), format)[0]

    def export(
        self,
        folder: StrPath,
        *,
        format: str = "csv",
        val: float | None = None,
        sample_rate: int | None = None,
        trim_db: float | None = None,
        level_db: float | None = None,
    ) -> "Corpus":
        """Write mono 16-bit `wavs/ID.wav` and a manifest into a new folder; return that corpus.

        `format` is one of `write`'s, or a trainer's: "piper", "f5", "xtts", "styletts2" or
        "gpt_sovits". "parquet" holds the audio inside it, as Hugging Face's `datasets` does.
        Rows that a `split` column or `val=0.05` holds out are kept from the training list.
        `sample_rate` (Hz) is the trainer's by default, and is otherwise needed if the clips' rates
        differ. `trim_db=40` trims ends that are 40 dB below the loudest part. `level_db=-23` sets
        the speech's RMS, in dBFS.

        >>> from ttskit import demo_corpus
        >>> demo_corpus()[:2].export("voice", format="f5").load_audio(0)[1]
        24000
        """
        return Export(local_path(folder), format, val, sample_rate, trim_db, level_db).run(self)


def read_corpus(
    path: StrPath | Iterable[StrPath] | Any,
    *,
    format: str | None = None,
    errors: str = "raise",
    columns: Mapping[str, str] | Sequence[str] | None = None,
    root: StrPath | None = None,
    encoding: str | None = None,
    text: bool = True,
) -> Corpus:
    """Read a corpus from its folder or its manifest. No audio is opened.

    `path` may also be tar shards, a glob, a list of any of these, or a `datasets.Dataset`.
    `format` names the layout, which is otherwise detected. `errors="skip"` leaves out
    unreadable rows and lists them in `corpus.skipped`. `columns` maps the corpus's names to
    the file's, as `{"text": "Words"}`, or lists them for a file with no header, as
    `["audio", "speaker", "text"]`. `root` is the folder that holds the audio, where the listed
    paths come from another machine. `encoding` is that of text which is not UTF-8.
    With `text=False`, transcripts are optional, and `path` may be audio files or their folder.

    >>> _ = Path("metadata.csv").write_text("a|Dr. Lee|Doctor Lee", encoding="utf-8")
    >>> read_corpus(".")[0]
    {'id': 'a', 'audio': '...a.wav', 'text': 'Doctor Lee', ..., 'raw_text': 'Dr. Lee'}
    """
    return restore_names(read(Corpus, path, Reading(format, errors, columns, encoding, text), root))
