"""Long recordings and tar shards, through the loop that `prepare`, `audit` and `export` share."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.audio.test_audio import encode, refusal, tone
from ttskit import DataError, audio
from ttskit.audio import decoders, decoding, tars
from ttskit.audio.clips import map_clips

RATE = 16000
KINDS = [("WAV", None), ("WAV", "GSM610"), ("FLAC", None), ("MP3", None), ("MP3", "no index")]
KINDS += [("OGG", "VORBIS"), ("OGG", "OPUS")]


def record(path, seconds=12, format="MP3", subtype=None, rate=RATE):
    """Write bursts of noise, which keep an MP3's bit reservoir busy."""
    time = np.arange(seconds * rate) / rate
    wave = np.random.default_rng(0).uniform(-0.4, 0.4, len(time)) * np.sin(5 * time) ** 8
    data = encode(wave, rate, format, None if subtype == "no index" else subtype)
    path.write_bytes(data[data.index(data[:2], 100) :] if subtype == "no index" else data)
    return str(path)


def samples_of(spans, workers=2):
    results = dict(map_clips(lambda i, clip: clip.samples, spans, workers))
    return [results[i] for i in range(len(spans))]


@pytest.fixture
def decoded(monkeypatch):
    """The number of samples in each block that libsndfile gives."""
    counts, reader = [], decoders.sound_file()

    def read(*args, real=reader.read, **options):
        counts.append(len(block := real(*args, **options)))
        return block

    monkeypatch.setattr(reader, "read", read)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("format, subtype", KINDS)
def test_segments_and_blocks_equal_a_whole_decode(tmp_path, capfd, monkeypatch, format, subtype):
    monkeypatch.setattr(decoding, "_BLOCK", 10_000)
    source = record(tmp_path / "a", format=format, subtype=subtype)
    whole = audio.decode(source).samples
    np.testing.assert_array_equal(np.concatenate([b.samples for b in audio.stream(source)]), whole)
    firsts = np.random.default_rng(0).integers(0, len(whole) - 1, 20)
    pairs = [(a, a + 100 + a % 7000) for a in firsts] + [(0, len(whole))] * 2
    pairs += [(len(whole) - back, len(whole)) for back in (300, 2000, 7000)]
    spans = [(source, a / RATE, b / RATE) for a, b in pairs]
    for found in samples_of(spans), [audio.decode(s, start=a, end=b).samples for s, a, b in spans]:
        for (first, last), samples in zip(pairs, found):
            np.testing.assert_array_equal(samples, whole[first:last])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("workers", [0, 3])
def test_shuffled_overlapping_segments_cost_one_pass(tmp_path, decoded, workers):
    files = [record(tmp_path / name, 6) for name in "abcd"]
    spans = [(file, start, start + 2) for start in (3, 0, 4, 1, 2) for file in files]
    assert [len(samples) for samples in samples_of(spans, workers)] == [2 * RATE] * 20
    assert sum(decoded) == 4 * 6 * RATE


def test_a_later_call_goes_on_from_the_last_until_the_file_changes(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(decoding, "_WORTH_KEEPING", 1)
    source = record(tmp_path / "a.mp3")
    samples_of([(source, 0, 2), (source, 2, 4)])
    samples_of([(source, 3, 6)])
    audio.load(source, start=7, end=8)
    assert sum(decoded) == 8 * RATE
    expected = soundfile.read(source, dtype="float32")[0][RATE : 2 * RATE]
    np.testing.assert_allclose(audio.load(source, start=1, end=2)[0], expected, atol=1e-7)
    (tmp_path / "b.mp3").write_bytes(encode(np.zeros(12 * RATE), RATE, "MP3"))
    os.replace(tmp_path / "b.mp3", source)
    assert not audio.load(source, start=9, end=10)[0].any()


@pytest.mark.parametrize("format, subtype", KINDS[3:6])
def test_one_far_segment_is_reached_by_a_jump(tmp_path, decoded, monkeypatch, format, subtype):
    monkeypatch.setattr(decoding, "_FAR", 1)
    monkeypatch.setattr(decoding, "_RUN_UP", 3 * RATE)
    source = record(tmp_path / "a", format=format, subtype=subtype)
    whole = audio.load(source)[0]
    decoded.clear()
    np.testing.assert_allclose(audio.load(source, start=11)[0], whole[11 * RATE :], 0, 2e-7)
    assert sum(decoded) < 5 * RATE
    assert refusal(source, start=30).kind == "bad segment"


def test_a_long_recording_is_never_held(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", 10_000)
    source = record(tmp_path / "a.mp3", 60, rate=8000)
    spans = [(source, start, start + 1) for start in range(59, 19, -1)]
    tracemalloc.start()
    try:
        assert sum(len(block.samples) for block in audio.stream(source)) == 480_000
        assert sum(n for _, n in map_clips(lambda i, c: len(c.samples), spans, 2)) == 320_000
        assert tracemalloc.get_traced_memory()[1] < 4 * 480_000 / 3
    finally:
        tracemalloc.stop()


def test_the_jobs_of_one_recording_run_side_by_side(tmp_path):
    source, meeting = record(tmp_path / "a.mp3", 3), threading.Barrier(3, timeout=30)
    spans = [(source, start, start + 1) for start in range(3)]
    assert sorted(n for _, n in map_clips(lambda i, clip: meeting.wait(), spans, 3)) == [0, 1, 2]


@pytest.mark.parametrize("format", ["MP3", "FLAC"])
def test_a_bad_segment_stops_no_other(tmp_path, format):
    source = record(tmp_path / "a", format=format)
    times = [(1, 2), (-1, 1), (3, 2), (11, 13), (40, 41), (11.5, 12.4)]
    found = samples_of([(source, *pair) for pair in times] + [(f"{source}x", 0, 1)])
    outcomes = [getattr(result, "kind", None) or len(result) for result in found]
    assert outcomes == [RATE, *["bad segment"] * 4, RATE // 2, "missing"]
    os.truncate(source, os.path.getsize(source) // 2)
    found = samples_of([(source, 1, 2), (source, 5, 7), (source, 9, 10)])
    assert len(found[0]) == RATE and found[1].kind == "truncated"
    assert isinstance(found[2], audio.AudioError)


def pack(path, files, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=format, encoding="utf-8") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname = tarfile.LNKTYPE, data
            elif data is None:
                member.type = tarfile.DIRTYPE
            else:
                member.size = len(data)
            tar.addfile(member, io.BytesIO(data) if member.size else None)
    return str(path)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_the_index_holds_what_tarfile_wrote(tmp_path, format):
    files = {"a.txt": b"x" * 513, "é/ü.wav": b"", "d" * 90 + "/" + "n" * 100: bytes(1024)}
    path = pack(tmp_path / "a.tar", {"./": None, **files, "./x/../../b": "a.txt"}, format)
    index = tars.members(path)
    assert dict(zip(index, tars.read_members(path, index))) == files | {"b": b"x" * 513}
    assert tars.members(path) is index
    (tmp_path / "a.tar").write_bytes(b"".join([(tmp_path / "a.tar").read_bytes()] * 2))
    assert tars.members(path)["a.txt"][0] == index["a.txt"][0] + os.path.getsize(path) // 2


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[:700], "cut off or damaged near 'a.wav'. Copy it again"),
        (lambda data: data[:1536], "cut off or damaged near 'a.wav'"),  # between two members
        (lambda data: data[:1600], "cut off or damaged near 'a.wav'"),
        (lambda data: data.replace(b"b.wav", b"c.wav"), "damaged near 'a.wav'"),
        (lambda data: data[:900].ljust(30_720, b"\0"), "cut off or damaged near 'a.wav'"),
        (lambda data: bytes(30_720), "cut off or damaged at its start"),
        (lambda data: b"", "not a tar file"),
        (lambda data: b"words " * 200, "not a tar file"),
        (gzip.compress, "compressed.*Decompress it"),
    ],
)
def test_a_tar_that_cannot_be_read_in_place_is_named(tmp_path, damage, message):
    source = pack(path := tmp_path / "a.tar", {"a.wav": bytes(1000), "b.wav": b"b"}) + "#a.wav"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=message):
        tars.members(path)
    assert refusal(source).kind == "truncated"


@pytest.mark.parametrize("record", [512, 10_240, 2**16, 2**20])
@pytest.mark.parametrize("size", [1, 9000, 9500])
def test_a_whole_tar_may_end_in_any_padding(tmp_path, monkeypatch, record, size):
    monkeypatch.setattr(tarfile, "RECORDSIZE", record)
    assert list(tars.members(pack(tmp_path / "a.tar", {"a": b"x" * size}))) == ["a"]


@pytest.mark.parametrize("descriptors", [True, False])
def test_a_member_equals_the_loose_file(tmp_path, monkeypatch, descriptors):
    if not descriptors:  # as on macOS and Windows, and for a large member
        monkeypatch.delattr(os, "memfd_create", raising=False)
    loose = [record(tmp_path / str(n), 1, *kind) for n, kind in enumerate(KINDS)]
    files = {f"en/{n}.x": (tmp_path / str(n)).read_bytes() for n in range(len(loose))}
    tar = pack(tmp_path / "a.tar", files)
    for times in (None, None), (0.5, 0.75):
        inside = samples_of([(f"{tar}#{name}", *times) for name in files])
        for ours, theirs in zip(inside, samples_of([(file, *times) for file in loose])):
            np.testing.assert_array_equal(ours, theirs)
    assert audio.source_file(f"{tar}#en/0.x") == tar
    assert refusal(f"{tar}#en/none.wav").kind == "missing"


def test_each_shard_is_read_in_its_order(tmp_path):
    files = dict.fromkeys("cab", encode(tone()))
    x, y = pack(tmp_path / "x.tar", files), pack(tmp_path / "y.tar", files)
    spans = [(f"{tar}#{name}", None, None) for name in "abc" for tar in (x, y)]
    order = [source for _, source in map_clips(lambda i, clip: clip.source, spans, 0)]
    assert order == [f"{tar}#{name}" for tar in (x, y) for name in "cab"]


@pytest.mark.slow
def test_another_process_reads_a_member(tmp_path):
    tar = pack(tmp_path / "a.tar", {"a.wav": encode(tone())})
    program = "import sys; from ttskit import audio; print(*audio.read_header(sys.argv[1]))"
    output = subprocess.check_output([sys.executable, "-c", program, f"{tar}#a.wav"], text=True)
    assert output.strip() == "22050 22050 1"


@pytest.mark.slow
def test_prepare_audit_and_export_take_one_pass_over_a_recording_in_a_tar(tmp_path, decoded):
    whole = audio.load(loose := record(tmp_path / "a.mp3"))[0]
    source = pack(tmp_path / "a.tar", {"a.mp3": Path(loose).read_bytes()}) + "#a.mp3"
    starts = [8, 0, 10, 4, 2, 6]
    times = {"start": starts, "end": [start + 2 for start in starts]}
    corpus = tk.Corpus({"id": starts, "audio": [source] * 6, "text": "Words.", **times})
    decoded.clear()
    store = tk.prepare(corpus, tmp_path / "store", mel=None, wave=True, sample_rate=RATE)
    tk.audit(corpus)
    exported = corpus.export(tmp_path / "out", sample_rate=RATE)
    assert sum(decoded) == 3 * len(whole)
    for i, start in enumerate(starts):
        expected = whole[start * RATE : (start + 2) * RATE]
        np.testing.assert_allclose(store[i]["wave"], expected, atol=2**-15)
        np.testing.assert_allclose(exported.load_audio(i)[0], expected, atol=2**-15)
