"""Whatever a manifest holds, reading gives a corpus or a DataError."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ttskit as tk
from ttskit.corpus.table import where

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

WORDS = [
    "a",
    "b.wav",
    "id",
    "text",
    "path",
    "start",
    "end",
    "duration",
    "It is so.",
    "é",
    "1.5",
    "-1",
    "",
]
MARKS = [*'|\t;," \n\r\\/#.', "\n", "\n", '""', "\ufeff", "1e999", "x" * 300]
texts = st.lists(st.sampled_from(WORDS + MARKS) | st.text(max_size=2), max_size=25).map("".join)
grids = st.builds(
    lambda separator, rows: "\n".join(map(separator.join, rows)),
    st.sampled_from("|\t;, "),
    st.lists(st.lists(st.sampled_from(WORDS), min_size=2, max_size=4), max_size=5),
)
KEYS = st.sampled_from(
    [
        "id",
        "audio",
        "text",
        "normalized_text",
        "speaker",
        "offset",
        "duration",
        "start",
        "supervisions",
        "recording",
        "sources",
        "recording_id",
        "channel",
        "channels",
        "type",
        "source",
        "custom",
        "transforms",
        "path",
        "_line",
        "_file",
    ]
)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from([*WORDS, "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
modes = st.sampled_from(["raise", "skip"])


def damaged(record):
    """Return a strategy for a record with a field or two replaced, at any depth."""
    if isinstance(record, list):
        return st.lists(damaged(record[0]), min_size=1, max_size=2)
    if not isinstance(record, dict):
        return st.just(record)
    whole = st.fixed_dictionaries({key: damaged(value) for key, value in record.items()})
    keys = st.sampled_from(list(record)) | KEYS
    return st.builds(dict.__or__, whole, st.dictionaries(keys, values, max_size=1))


ROW = {"audio_filepath": "a.wav", "text": "One.", "duration": 1}
SPOKEN = {"id": "a", "recording_id": "r", "start": 0, "duration": 1, "channel": 0, "text": "One."}
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
CUT = {"id": "c", "start": 0, "supervisions": [SPOKEN], "recording": RECORDING}


def check(factory, errors, files):
    folder = factory.mktemp("fuzz")
    for name, content in files.items():
        if not isinstance(content, str):
            content = "\n".join(map(json.dumps, content))
        (folder / name).write_bytes(content.encode())
    try:
        corpus = tk.read_corpus(folder / next(iter(files)), errors=errors)
    except tk.DataError as error:
        assert str(folder) in str(error)
    else:
        assert len({row["id"] for row in corpus}) == len(corpus)
        assert all(str(folder) in where(corpus, i) for i in range(len(corpus)))
        assert len(corpus) or corpus.skipped


@given(st.sampled_from(["a.csv", "1.trans.txt", "1.trans.tsv", "a.json"]), texts | grids, modes)
def test_text(tmp_path_factory, name, content, errors):
    check(tmp_path_factory, errors, {name: content})


@given(texts | grids, modes)
def test_tables(tmp_path_factory, content, errors):
    check(tmp_path_factory, errors, {"a.csv": content})


@given(
    grids, texts | grids, st.dictionaries(st.sampled_from(["segments", "utt2dur"]), grids), modes
)
def test_kaldi(tmp_path_factory, recordings, text, more, errors):
    check(tmp_path_factory, errors, {"wav.scp": recordings, "text": text} | more)


@given(damaged([ROW]) | damaged([CUT]) | st.lists(values, max_size=2), modes)
def test_json(tmp_path_factory, records, errors):
    check(tmp_path_factory, errors, {"a.jsonl": records})


@given(damaged([SPOKEN]), damaged([RECORDING]) | st.lists(values, max_size=1), modes)
def test_lhotse_pairs(tmp_path_factory, spoken, recordings, errors):
    check(tmp_path_factory, errors, {"supervisions.jsonl": spoken, "recordings.jsonl": recordings})


@given(st.sampled_from(["csv", "filelist", "ljspeech"]), st.lists(texts, min_size=1, max_size=3))
@example("csv", ["One"])
@example("filelist", ["One"])
@example("ljspeech", ["One"])
def test_a_writer_keeps_the_text_or_refuses(tmp_path_factory, format, words):
    folder = tmp_path_factory.mktemp("fuzz")
    paths = [folder / "wavs" / f"{i}.wav" for i in range(len(words))]
    try:
        path = tk.Corpus({"audio": paths, "text": words}).write(folder, format=format)
    except tk.DataError:
        assert not list(folder.iterdir())
        assert not all(word.strip().isalpha() for word in words)
    else:
        copy = tk.read_corpus(path, format=format)["text"]
        assert [
            text for text, word in zip(copy, words) if word.isascii() and word.isprintable()
        ] == [word.strip() for word in words if word.isascii() and word.isprintable()]
