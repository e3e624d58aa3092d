import io
import pickle
import struct
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ttskit import audio
from ttskit.audio import decoding, sources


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


def noise(seconds, rate=16000, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, round(seconds * rate))


@pytest.mark.parametrize("tags", [b"", b"TAG" + bytes(125) + b"ID3\3\0\0\0\0\x20\0" + bytes(4096)])
def test_joined_mp3s_are_read_to_the_end(save, capfd, tags):
    first, second = (encode(wave, 44100, "MP3") for wave in (noise(1, 44100), tone(44100, 2)))
    alone = audio.load(single := save(first, "a.mp3"))[0]
    wave = audio.load(source := save(first + tags + second, "ab.mp3"))[0]
    assert 3 <= len(wave) / 44100 < 3.15  # the encoder's padding between the two is kept
    assert audio.read_header(source).samples == len(wave)
    np.testing.assert_array_equal(wave[:44100], alone)
    assert audio.load(source, start=2.5, end=3)[0].std() == pytest.approx(0.5 / 2**0.5, abs=0.03)
    assert decoding.differs_from_0_2(source, None, None)
    assert not decoding.differs_from_0_2(single, None, None)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("indexed", [True, False])
def test_a_large_tag_after_an_mp3_is_no_second_file(save, indexed):
    data = encode(noise(1), 16000, "MP3")
    data = data if indexed else data[data.index(data[:2], 100) :]
    edge = b"APETAGEX" + struct.pack("<III", 2000, 9032, 1)
    tag = edge + b"\0\0\0\xa0" + bytes(8) + b"x" * 9000 + edge + b"\0\0\0\x80" + bytes(8)
    np.testing.assert_array_equal(audio.load(save(data + tag))[0], audio.load(save(data))[0])


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
def test_other_joined_files_are_refused(save, format):
    data = [encode(noise(1, seed=seed), 16000, format) for seed in (0, 1)]
    source = save(b"".join(data))
    assert "several files joined end to end" in str(refusal(source))
    for span in (None, None), (0.5, 1):  # so an old store's values for the first part are not kept
        with pytest.raises(audio.AudioError, match="several files joined"):
            decoding.differs_from_0_2(source, *span)


@pytest.mark.parametrize("has_memfd", [True, False])  # conda's Python and macOS lack it
def test_joined_mp3s_of_two_rates_are_refused(save, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr("os.memfd_create", raising=False)
    data = [encode(noise(1, rate), rate, "MP3") for rate in (16000, 44100)]
    assert "sample rate or its channels change" in str(refusal(save(b"".join(data))))


@pytest.mark.parametrize(
    "left, right, expected",
    [
        (tone(), -0.9 * tone(), tone()),
        (0.5 * noise(1, 22050), tone(), tone()),  # another voice on each side
        (0 * tone(), tone(), tone()),
        (tone(), 0.8 * tone(), 0.9 * tone()),
    ],
    ids=["opposed", "two voices", "one side silent", "one voice"],
)
def test_channels_are_averaged_only_if_they_hold_one_sound(save, left, right, expected):
    source = save(encode(np.stack([left, right], 1)))
    np.testing.assert_allclose(audio.load(source)[0], expected, atol=1e-4)
    assert decoding.differs_from_0_2(source, None, None) == np.array_equal(expected, tone())


def test_each_segment_of_a_call_has_its_own_speaker(save):
    quiet, ann, bo = np.zeros(16000), tone(16000), noise(1)
    source = save(encode(np.c_[np.r_[ann, quiet], np.r_[quiet, bo]], 16000))
    np.testing.assert_allclose(audio.load(source, start=0, end=1)[0], ann, atol=1e-4)
    np.testing.assert_allclose(audio.load(source, start=1, end=2)[0], bo, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name, codec", [("a.mp4", "aac"), ("a.webm", "libopus"), ("a.m4b", "aac")])
@pytest.mark.parametrize("starts", [[0], [2.5], [0, 4]])
def test_times_follow_the_containers_clock(tmp_path, name, codec, starts):
    av = pytest.importorskip("av")
    with av.open(source := str(tmp_path / name), "w") as container:
        track = container.add_stream(codec, rate=48000, layout="mono")
        packets = []
        for second in range(len(starts)):
            frame = av.AudioFrame.from_ndarray(np.float32([tone(48000)]), "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 48000 * second
            packets += track.encode(frame)
        for packet in packets + track.encode():
            second = int(len(starts) > 1 and packet.pts * packet.time_base >= 1)
            packet.pts = packet.dts = packet.pts + round(
                (starts[second] - second) / packet.time_base
            )
            container.mux(packet)
    wave, rate = audio.load(source)
    loud = np.abs(wave[: len(wave) // 480 * 480]).reshape(-1, 480).max(1) > 0.2  # each 10 ms
    edges = np.flatnonzero(np.diff(loud, prepend=0, append=0)) / 100
    np.testing.assert_allclose(edges, [s + end for s in starts for end in (0, 1)], atol=0.05)
    assert audio.load(source, start=starts[-1] + 0.2, end=starts[-1] + 0.8)[0].std() > 0.3
    assert decoding.differs_from_0_2(source, None, None) == (starts != [0])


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
