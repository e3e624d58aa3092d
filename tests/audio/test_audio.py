import io
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ttskit import audio
from ttskit.audio import sources


def tone(rate=22050, seconds=1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def encode(wave, rate=22050, format="WAV", subtype=None):
    if format not in soundfile.available_formats():
        pytest.skip(f"this libsndfile has no {format}")
    soundfile.write(data := io.BytesIO(), wave, rate, subtype, format=format)
    return data.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(data, name="a.wav"):
        (tmp_path / name).write_bytes(data)
        return str(tmp_path / name)

    return save


def refusal(source, **times):
    with pytest.raises(audio.AudioError) as caught:
        audio.load(source, **times)
    assert source in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    "format, subtype, step",
    [
        ("WAV", "PCM_U8", 2**-7),
        ("WAV", "PCM_16", 2**-15),
        ("WAV", "PCM_24", 2**-23),
        ("WAV", "PCM_32", 1e-7),
        ("WAV", "FLOAT", 1e-7),
        ("FLAC", "PCM_16", 2**-15),
        ("OGG", "VORBIS", 0.05),
        ("MP3", None, 0.05),
    ],
)
def test_every_depth_gives_the_tone(save, format, subtype, step):
    source = save(encode(tone(), format=format, subtype=subtype), f"a.{format.lower()}")
    wave, rate = audio.load(source)
    assert (wave.dtype, rate, audio.read_header(source)) == (np.float32, 22050, (22050, 22050, 1))
    np.testing.assert_allclose(wave, tone(), atol=step)


def test_two_equal_channels_give_the_mono_tone(save):
    source = save(encode(np.stack([tone(), tone()], 1)))
    assert audio.decode(source).samples.shape == (22050, 2)
    np.testing.assert_array_equal(audio.load(source)[0], audio.load(save(encode(tone())))[0])


@pytest.mark.parametrize("rate", [16000, 22050, 48000])
def test_resampling_keeps_the_length_and_the_wave(save, rate):
    wave, new_rate = audio.load(save(encode(tone(rate), rate)), sample_rate=22050)
    assert (len(wave), new_rate) == (22050, 22050)
    np.testing.assert_allclose(wave[200:-200], tone()[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    "data, kind",
    [
        (b"", "empty"),
        (encode(tone()[:0]), "empty"),
        (b"not audio\n", "undecodable"),
        (encode(np.stack([tone(), -tone()], 1)), "channels cancel"),
        (encode(np.append(tone(), np.nan), subtype="FLOAT"), "non-finite"),
        (encode(np.zeros(3601), rate=1), "too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(save, data, kind):
    error = pickle.loads(pickle.dumps(refusal(save(data))))
    assert error.kind == kind


def test_a_missing_file_is_named(tmp_path):
    assert refusal(str(tmp_path / "a.wav")).kind == refusal(str(tmp_path)).kind == "missing"


@pytest.mark.parametrize("format", ["WAV", "RF64", "W64", "AIFF", "AU", "FLAC", "OGG", "MP3"])
def test_half_a_file_is_never_read_as_a_clip(save, format):
    data = encode(np.random.default_rng(0).uniform(-0.5, 0.5, 88200), format=format)
    assert refusal(save(data[: len(data) // 2], f"a.{format}")).kind == "truncated"


@pytest.mark.parametrize("size", [0, 2_000_000_000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_wav_gives_the_bytes_present(save, size):
    data = encode(tone())
    source = save(data[:40] + size.to_bytes(4, "little") + data[44:])
    assert audio.decode(source).streamed and audio.read_header(source) == (22050, 22050, 1)
    np.testing.assert_allclose(audio.load(source)[0], tone(), atol=1e-4)
    assert not audio.decode(save(data)).streamed


def test_a_flac_of_unknown_length(save):
    data = bytearray(encode(tone(), format="FLAC"))
    data[22:26] = bytes(4)
    np.testing.assert_allclose(audio.load(save(data, "a.flac"))[0], tone(), atol=1e-4)


def test_a_variable_rate_mp3_without_its_index_is_read_to_the_end(save):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 24000)
    data = encode(np.append(noise, tone(48000, 3)), 48000, "MP3")
    source = save(data[data.index(data[:2], 100) :], "a.mp3")
    assert soundfile.info(source).frames < 100_000  # libsndfile's own guess is far too short
    assert 168_000 <= len(audio.load(source)[0]) <= 168_000 + 2 * 1152


def test_segments(save):
    source = save(encode(tone(), subtype="FLOAT"))
    np.testing.assert_allclose(audio.load(source, start=0.2, end=0.6)[0], tone()[4410:13230], 1e-6)
    for end in 1.01, 1.4, 1.5:  # cut, as Kaldi does
        assert len(audio.load(source, start=0.5, end=end)[0]) == 11025
    for times in {"end": 1.51}, {"start": 2}, {"start": 0.5, "end": 0.4}, {"start": -1}:
        assert refusal(source, **times).kind == "bad segment"


def test_a_segment_of_a_recording_over_the_limit(save):
    assert len(audio.load(save(encode(np.zeros(40_000), rate=10)), start=3700, end=3702)[0]) == 20


def test_real_wav_variants(data):
    shapes = {
        "8000Hz-le-2ch-1byteu": (800, 2),
        "8000Hz-le-1ch-1byte-ulaw": (9, 1),
        "8000Hz-le-4ch-9S-12bit": (9, 4),
        "8000Hz-le-3ch-5S-24bit": (5, 3),
        "8000Hz-be-3ch-5S-24bit": (5, 3),
        "44100Hz-le-1ch-4bytes": (4410, 1),
        "44100Hz-be-1ch-4bytes": (4410, 1),
        "44100Hz-le-1ch-4bytes-rf64": (4410, 1),
        "44100Hz-2ch-32bit-float-le": (441, 2),
        "44100Hz-2ch-32bit-float-be": (441, 2),
        "48000Hz-2ch-64bit-float-le-wavex": (480, 2),
    }
    for name, shape in shapes.items():
        clip = audio.decode(str(data / "wav_formats" / f"test-{name}.wav"))
        assert (clip.samples.shape, clip.rate) == (shape, int(name.split("Hz")[0]))


@given(st.sampled_from(["WAV", "FLAC"]), st.integers(0, 60), st.binary(min_size=1, max_size=4))
def test_a_damaged_header_gives_audio_or_an_audio_error(tmp_path_factory, format, at, junk):
    data = bytearray(encode(tone()[:500], format=format))
    data[at : at + len(junk)] = junk
    path = tmp_path_factory.getbasetemp() / "fuzz.wav"
    path.write_bytes(data)
    try:
        assert np.isfinite(audio.load(str(path))[0]).all()
    except audio.AudioError as error:
        assert "fuzz.wav" in str(error)


def test_a_plain_wav_gives_libsndfiles_samples_whatever_follows_them(save):
    noise = np.random.default_rng(0).uniform(-1, 1, (999, 2))
    source = save(encode(noise) + b"LIST\4\0\0\0INFO")
    expected = soundfile.read(source, dtype="float32")[0]
    np.testing.assert_array_equal(audio.decode(source).samples, expected)
    np.testing.assert_array_equal(audio.decode(source, start=0.02).samples, expected[441:])


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
def test_one_channel_of_a_recording(save, format):
    source = save(encode(np.stack([tone(), -tone()], 1), format=format), f"a.{format}")
    both = audio.decode(source).samples
    for channel in 0, 1:
        side = f"{source}#channel={channel}"
        np.testing.assert_array_equal(audio.load(side)[0], both[:, channel])
        np.testing.assert_array_equal(audio.load(side, start=0.2)[0], both[4410:, channel])
        assert (audio.read_header(side), audio.source_file(side)) == ((22050, 22050, 1), source)
    assert "it has 2, counted from 0" in str(refusal(f"{source}#channel=2"))


def test_the_decoder_says_nothing_of_an_mp3s_tag(save, capfd):
    comment = b"COMM\0\0\0\4\0\0\0eng"  # with no text, as some taggers write it
    data = encode(tone(), format="MP3")
    tagged = save(b"ID3\3\0\0\0\0\0\x0e" + comment + data, "a.mp3")
    np.testing.assert_array_equal(audio.load(tagged)[0], audio.load(save(data, "b.mp3"))[0])
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["aac", "mp4", "webm"])
def test_real_containers_hold_the_same_reading_as_the_mp3(data, save, ending):
    pytest.importorskip("av")
    source = save((data / "containers" / f"p001.{ending}").read_bytes(), "misnamed.wav")
    wave, rate = audio.load(source)
    assert audio.read_header(source) == (len(wave), 44100, 2) and not audio.decode(source).streamed
    assert len(wave) / rate == pytest.approx(9.013, abs=0.05)
    ours, theirs = wave[44100:88200], soundfile.read(data / "containers/p001.mp3")[0].mean(1)
    gain = np.correlate(theirs[41000:91300], ours).max() / np.dot(ours, ours)  # at the best lag
    assert gain == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(audio.load(source, start=5, end=6)[0], wave[5 * rate : 6 * rate])
    assert refusal(source, start=8, end=10).kind == "bad segment"


@pytest.mark.parametrize("ending", ["mp4", "webm"])
def test_half_a_container_is_never_read_as_a_clip(data, save, ending):
    pytest.importorskip("av")
    half = (data / "containers" / f"p001.{ending}").read_bytes()[:30_000]
    assert refusal(save(half)).kind in ("truncated", "undecodable")


def test_a_missing_pyav_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in str(refusal(save(b"\0\0\0\x1cftypM4A ", "a.m4a")))


@pytest.mark.parametrize(
    "array, expected",
    [
        ([0.5, -0.25, 0.0], [[0.5], [-0.25], [0]]),
        ([16384, -8192, 0], [[0.5], [-0.25], [0]]),
        ([[0.5, -0.25, 0.0], [0.0, 0.5, 1.0]], [[0.5, 0], [-0.25, 0.5], [0, 1]]),
    ],
)
def test_a_parquet_cell_of_samples(tmp_path, array, expected):
    cells = [None, {"path": "a.wav", "array": array, "sampling_rate": 8000}]
    pq.write_table(pa.table({"audio": cells}), path := tmp_path / "a.parquet")
    clip = audio.decode(f"{path}#audio:1")
    assert (clip.samples.tolist(), clip.rate) == (expected, 8000)
    assert refusal(f"{path}#audio:0").kind == "empty"
    with sources.open_bytes(clip.source, sources.parse(clip.source))[0] as file:
        assert b"PEAK" not in file.read()  # that chunk holds the time, so the hash would change


def test_a_large_parquet_row_group_is_never_held_whole(tmp_path, monkeypatch):
    cells = [{"bytes": encode(np.full(5000, i / 256))} for i in range(200)]
    options = {"use_dictionary": False, "write_batch_size": 1, "data_page_size": 2**14}
    pq.write_table(pa.table({"audio": cells}), path := tmp_path / "a.parquet", **options)
    monkeypatch.setattr(sources, "_MAX_HELD", 50_000)
    before = pa.total_allocated_bytes()
    for row in 0, 150, 149, 3, 199, 198:
        assert audio.load(f"{path}#audio:{row}")[0][0] == row / 256
        assert pa.total_allocated_bytes() - before < 2**20 + 1_000_000  # a buffer, and half of it
