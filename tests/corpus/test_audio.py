import io
import pickle

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ttskit.corpus import audio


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
    assert (wave.dtype, rate, audio.measure(source)) == (np.float32, 22050, (22050, 22050, 1))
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
    assert audio.decode(source).streamed and audio.measure(source) == (22050, 22050, 1)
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
    assert len(audio.load(source, start=0.5, end=1.01)[0]) == 11025  # a rounded end
    for times in {"end": 1.5}, {"start": 2}, {"start": 0.5, "end": 0.4}, {"start": -1}:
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
