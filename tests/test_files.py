import gzip
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ttskit import files
from ttskit.errors import DataError

TEXT = "a|café\n\nb|日本語\u2028same line\x0c\nc|end"
LINES = [(1, "a|café"), (2, ""), (3, "b|日本語\u2028same line\x0c"), (4, "c|end")]


@pytest.fixture
def save(tmp_path):
    def save(data, name="list.txt"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.mark.parametrize("block", [5, 2**22])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-16", "utf-16-be"])
def test_marks_line_ends_and_gzip_give_the_same_lines(save, monkeypatch, encoding, end, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    data = ("\ufeff" + TEXT.replace("\n", end)).encode(encoding or "utf-8")
    assert list(files.read_lines(save(data), encoding=encoding)) == LINES
    assert list(files.read_lines(save(gzip.compress(data)), encoding=encoding)) == LINES


def test_files_joined_end_to_end(save):
    parts = "\ufeffa\n".encode(), "\ufeffb\n".encode()
    assert files.read_text(save(b"".join(parts))) == "a\nb\n"
    assert files.read_text(save(b"".join(map(gzip.compress, parts)))) == "a\nb\n"


@pytest.mark.parametrize("block", [4, 5, 2**22])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_a_legacy_encoding_names_its_line_and_the_fix(save, monkeypatch, end, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    path = save(b"a|One.\nb|caf\xe9\nc|x".replace(b"\n", end))
    with pytest.raises(DataError, match=r"list.txt, line 2: not UTF-8.*with encoding=.$"):
        files.read_text(path)
    assert files.read_text(path, encoding="cp1252") == "a|One.\nb|café\nc|x\n"


@pytest.mark.parametrize("encoding", ["cp874", "utf-16", "utf-16-le"])
def test_no_encoding_is_guessed_or_suggested(save, encoding):
    path = save("a|สวัสดี\n".encode(encoding))
    with pytest.raises(DataError, match="line 1: not UTF-8.*name its encoding with encoding=.$"):
        files.read_text(path)
    with pytest.raises(DataError, match="Save it as UTF-8.$"):  # for a caller with no such option
        files.read_text(path, encoding=files.UTF8)
    assert files.read_text(path, encoding=encoding) == "a|สวัสดี\n"


def test_missing_and_damaged_files_are_named(save, tmp_path):
    with pytest.raises(DataError, match="absent.txt cannot be read"):
        files.read_text(tmp_path / "absent.txt")
    with pytest.raises(DataError, match="list.txt cannot be read.*damaged gzip"):
        files.read_text(save(gzip.compress(TEXT.encode() * 99)[:-20]))


def test_json_lines_and_arrays(save):
    records = [{"a": 1}, {"a": 2}]
    lines = save(b'{"a": 1}\n\n{"a": 2}\n')
    assert list(files.read_json_records(lines)) == list(zip([1, 3], records))
    array = save(json.dumps(records, indent=2).encode())
    assert list(files.read_json_records(array)) == list(zip([1, 2], records))


@pytest.mark.parametrize(
    "data", [b'{"a": 1}\n{"a": \n', b"{}\n7\n", b"[{},\n{]", b"{}\n" + b"[" * 9999]
)
def test_bad_json_names_its_line(save, data):
    with pytest.raises(DataError, match="list.txt, line 2: not"):
        list(files.read_json_records(save(data)))


def test_a_text_that_is_held_whole_has_a_limit(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT", 10)
    with pytest.raises(DataError, match="over 10 characters"):
        files.read_text(save(b"line\n" * 5))


CAPPED = """
import resource, sys
import pyarrow, soundfile
import ttskit as tk
from ttskit import audio, files
files.MAX_UNPACKED //= 4  # still twice the memory, and quicker to reach
used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28,) * 2)
for path in sys.argv[1:]:
    try:
        (audio.load if path.endswith(".wav") else tk.read_corpus)(path)
    except tk.DataError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_the_stated_limits_refuse_within_256_mb(save):
    bomb = save(gzip.compress(b"a|One.\n" * 2**21) * 40, "bomb.csv.gz")
    line = save(b"a|One.\nb|" + b"x" * 2**25, "line.csv")
    size = 2 * 8000 * 100_000
    head = b"RIFF%bWAVEfmt \x10\0\0\0\1\0\1\0\x40\x1f\0\0\x80\x3e\0\0\2\0\x10\0data%b"
    clip = save(head % ((size + 36).to_bytes(4, "little"), size.to_bytes(4, "little")), "long.wav")
    with open(clip, "r+b") as file:
        file.truncate(size + 44)  # a sparse file, which takes no room
    command = [sys.executable, "-c", CAPPED, bomb, line, clip]
    said = subprocess.check_output(command, text=True)
    assert "bomb.csv.gz unpacks to over 536,870,912 bytes" in said
    assert "line.csv, line 2: longer than 16,777,216 characters" in said
    assert "long.wav lasts longer than 3,600 s" in said


def test_a_failed_write_leaves_the_old_file(save, tmp_path):
    path = save(b"old")
    with pytest.raises(TypeError):
        files.write_atomic(path, "not bytes")
    assert path.read_bytes() == b"old"
    files.write_atomic(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


@given(st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b", b"[", b"{"]), st.binary(max_size=60))
def test_any_bytes_give_records_or_a_data_error(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "fuzz.json"
    path.write_bytes(start + rest)
    try:
        assert all(isinstance(record, dict) for _, record in files.read_json_records(path))
    except DataError as error:
        assert "fuzz.json" in str(error)
