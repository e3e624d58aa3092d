"""The audit on real recordings: untouched, and with faults planted in copies."""

import gzip
import io
import json

import numpy as np
import pytest
import soundfile as sf
import soxr

import ttskit as tk
from benchmarks.bench_prepare import flag_transcripts
from tests.quality.signals import RATE, found
from tests.support import need_model
from ttskit.quality.checks import JUDGEMENTS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ljspeech(data):
    return tk.read_corpus(data / "ljspeech" / "LJSpeech-1.1")


def rewrite(change, rate=RATE, subtype="PCM_16"):
    def plant(row, path, rows):
        sf.write(path, change(sf.read(path)[0]), rate, subtype)

    return plant


def patch(change):
    return lambda row, path, rows: path.write_bytes(change(path.read_bytes()))


def edit(**values):
    return lambda row, path, rows: row.update(values)


def reword(change):
    return lambda row, path, rows: row.update(text=change(row["text"]))


def copy_audio(row, path, rows):
    path.write_bytes(path.with_name("LJ001-0004.wav").read_bytes())


def copy_text(row, path, rows):
    row.update(text=rows[3]["text"].upper())


def leak(row, path, rows):
    copy_audio(row, path, rows)
    row.update(split="val")


def lengthen(row, path, rows):
    rewrite(lambda wave: np.tile(wave, 6))(row, path, rows)
    row.update(text=row["text"] * 6)


def through(low, high):
    return lambda wave: soxr.resample(soxr.resample(wave, RATE, low), low, high)


def hiss(seconds):
    return np.random.default_rng(0).normal(0, 0.001, int(seconds * RATE))


# Each way to damage LJ001-0016, which is 5.3 s long like LJ001-0004, and all that it must cause.
PLANTED = {
    "deleted": (lambda row, path, rows: path.unlink(), "missing audio"),
    "no bytes": (patch(lambda data: b""), "empty audio"),
    "no samples": (rewrite(lambda wave: wave[:0]), "empty audio"),
    "not audio": (patch(lambda data: b"not audio\n"), "undecodable audio"),
    "half copied": (patch(lambda data: data[: len(data) // 2]), "truncated audio"),
    "zeros": (rewrite(np.zeros_like), "silent audio"),
    "only an offset": (rewrite(lambda wave: wave * 0 + 0.3), "silent audio"),
    "NaN": (rewrite(lambda wave: np.append(wave, np.nan), subtype="FLOAT"), "non-finite audio"),
    "integers as floats": (rewrite(lambda wave: wave * 32768, subtype="FLOAT"), "wrong scale"),
    "a click": (rewrite(lambda wave: wave[9000:9200]), "too short"),
    "opposed channels": (rewrite(lambda wave: np.c_[wave, -wave]), "channels cancel"),
    "late segment": (edit(start=7.0, end=9.0), "bad segment"),
    "blank text": (edit(text="♪"), "empty text"),
    "foreign symbol": (reword(lambda text: text + " ŋ"), "unknown symbols"),
    "half the text": (reword(lambda text: text[: len(text) // 2]), "speaking rate"),
    "twice the text": (reword(lambda text: text * 2), "speaking rate"),
    "a year": (reword(lambda text: text + " 1984"), "digits"),
    "copied text": (copy_text, "repeated text"),
    "copied audio": (copy_audio, "repeated audio"),
    "leak": (leak, "repeated audio", "split overlap"),
    "too much gain": (rewrite(lambda wave: np.clip(wave * 2.5, -1, 1)), "clipping"),
    "clipped, then turned down": (rewrite(lambda wave: np.clip(wave, -0.3, 0.3)), "clipping"),
    "from 16 kHz": (rewrite(through(16_000, RATE)), "upsampled"),
    "from a telephone": (rewrite(through(8000, RATE)), "upsampled"),
    "raised to 44.1 kHz": (rewrite(through(RATE, 44_100), 44_100), "upsampled", "sample rate"),
    "16 kHz": (rewrite(through(RATE, 16_000), 16_000), "sample rate"),
    "8 kHz": (rewrite(through(RATE, 8000), 8000), "sample rate", "low rate"),
    "stereo": (rewrite(lambda wave: np.c_[wave, wave]), "channels"),
    "streamed": (patch(lambda data: data[:40] + b"\xff" * 4 + data[44:]), "streamed header"),
    "wrong seconds": (edit(duration=7.5), "declared duration"),
    "late start": (rewrite(lambda wave: np.r_[hiss(1.5), wave]), "long silence"),
    "late stop": (rewrite(lambda wave: np.r_[wave, hiss(5)]), "long silence"),
    "faint": (rewrite(lambda wave: wave / 10), "loudness"),
    "a fan": (rewrite(lambda wave: wave + 30 * hiss(6)[: len(wave)]), "noisy"),
    "a tone": (
        rewrite(lambda wave: 0.1 * np.sin(np.arange(len(wave))) + hiss(6)[: len(wave)]),
        "no speech",
    ),
    "a paragraph": (lengthen, "length"),
}
CHANGE_THE_VOICE = ("from a telephone", "8 kHz", "a fan")
TABLE = tk.tokenizer("characters", symbols=["<pad>", *map(chr, range(32, 127))])


@pytest.fixture(scope="module")
def healthy(ljspeech):
    """Ten rows, each with the bytes of a WAV file."""
    clips = []
    for row in ljspeech[[0, 1, 2, 3, 5, 7, 10, 15, 18, 19]]:
        sf.write(file := io.BytesIO(), *sf.read(row["audio"], dtype="int16"), format="WAV")
        clips.append((row, file.getvalue()))
    return clips


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_on_its_clip_and_nothing_else_is(fault, healthy, tmp_path):
    plant, *kinds = PLANTED[fault]
    rows = []
    for row, data in healthy:
        path = tmp_path / f"{row['id']}.wav"
        path.write_bytes(data)
        rows.append({"id": row["id"], "audio": path.name, "text": row["text"], "split": "train"})
    plant(rows[7], tmp_path / "LJ001-0016.wav", rows)
    manifest = tmp_path / "manifest.jsonl"
    manifest.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")

    report = tk.audit(manifest, mel="hifigan", text=TABLE)

    # A narrow band or loud noise may also change the voice, as another microphone would.
    excused = {("LJ001-0016", "wrong speaker")} if fault in CHANGE_THE_VOICE else set()
    assert found(report) - excused == {("LJ001-0016", kind) for kind in kinds}
    assert {(f.file, f.line) for f in report.findings} == {(str(manifest), 8)}
    assert len(report.clean) == 10 - bool(report.errors or JUDGEMENTS.keys() & kinds)
    if len(report.clean) == 10:
        assert len(tk.prepare(report.clean[7:8], mel="hifigan", text=TABLE)) == 1


def test_at_least_twenty_kinds_are_planted():
    assert len({kind for _, *kinds in PLANTED.values() for kind in kinds}) >= 20


@pytest.mark.parametrize("text", ["characters", "english"])
def test_untouched_ljspeech_has_no_findings(ljspeech, text):
    report = tk.audit(ljspeech, mel="hifigan", text=text)
    assert report.findings == []
    assert report.measures["seconds"].sum() == pytest.approx(132.078, abs=0.001)


@pytest.mark.parametrize(
    "name",
    ["librispeech", "libritts", "vctk/VCTK-Corpus", "common_voice/en", "thorsten", "css10_es"],
)
def test_other_real_corpora_have_no_errors_and_no_doubted_text(data, name):
    report = tk.audit(data / name)
    assert len(report.clean) >= 2
    assert {f.kind for f in report.findings} <= {"long silence", "upsampled", "loudness", "noisy"}


def test_common_voices_narrow_band_is_one_finding(data):
    report = tk.audit(data / "common_voice/en")
    (finding,) = [finding for finding in report.findings if finding.kind == "upsampled"]
    assert finding.id == "" and finding.message.startswith("8 of 8 clips")


def test_nemos_wrong_durations_are_findings(data):
    report = tk.audit(data / "nemo/tests/data/asr/an4_val.json", root=data / "nemo")
    wrong = [f.line for f in report.findings if f.kind == "declared duration"]
    assert sorted(wrong) == list(range(1, 11))
    assert report.measures["seconds"].sum() == pytest.approx(9.1)


def test_commands_are_findings_with_their_lines(data):
    report = tk.audit(data / "kaldi" / "mini_librispeech_pipes")
    assert len(report.errors) == 38
    assert all(f.line and "command" in f.message for f in report.errors)
    assert len(report.clean) == 0


def test_under_one_percent_of_all_ljspeech_transcripts_are_flagged(data):
    with gzip.open(data / "ljspeech_full/metadata.csv.gz", "rt", encoding="utf-8") as lines:
        texts = [line.rstrip("\n").split("|")[2] for line in lines]
    samples = np.loadtxt(data / "ljspeech_full/num_samples.tsv.gz", skiprows=1, usecols=1)
    assert len(flag_transcripts(texts, samples / RATE)) < 131
    # The limits are not simply slack: with every text one row off, they catch a good share.
    assert len(flag_transcripts(texts[:1000], samples[1:1001] / RATE)) > 250


def test_whisper_ranks_two_swapped_transcripts_first(ljspeech):
    model = need_model("openai/whisper-tiny")
    corpus = ljspeech[[1, 3, 7, 12, 15, 19]]
    texts = corpus["text"]
    texts[[1, 4]] = texts[[4, 1]]  # nearly equal in length, so no other check can tell

    report = tk.audit(corpus.with_columns(text=texts), asr=model)

    assert {(f.id, f.kind) for f in report.findings[:2]} == {
        ("LJ001-0004", "wrong transcript"),
        ("LJ001-0016", "wrong transcript"),
    }
    assert np.median(report.measures["mismatch"]) < 0.1


def doubted(report):
    return [finding.id for finding in report.findings if finding.kind == "wrong transcript"]


def test_swapped_twi_texts_fit_worst(data):
    corpus = tk.read_corpus(data / "common_voice/tw")
    texts, rng = corpus["text"], np.random.default_rng(0)
    lengths = np.array([len(text) for text in texts])
    shared = np.flatnonzero(np.bincount(lengths) > 1)
    pairs = np.array(
        [
            rng.choice(np.flatnonzero(lengths == length), 2, replace=False)
            for length in rng.choice(shared, 5, replace=False)
        ]
    )
    texts[pairs] = texts[pairs[:, ::-1]]

    report = tk.audit(corpus.with_columns(text=texts), align=True)

    assert np.isin(pairs, np.argsort(-report.measures["misfit"])[:15]).sum() >= 8
    assert np.isin(corpus["id"][pairs], doubted(report)).sum() >= 8


def test_under_three_percent_of_untouched_twi_is_doubted(data):
    report = tk.audit(data / "common_voice/tw", align=True)
    assert np.isfinite(report.measures["misfit"]).sum() == 205
    assert len(doubted(report)) < 0.03 * 205


def test_aligning_doubts_nothing_in_untouched_ljspeech(ljspeech):
    assert tk.audit(ljspeech, text="english", align=True).findings == []


@pytest.mark.parametrize("slope", [0, 0.5], ids=["white", "pink"])
@pytest.mark.parametrize("decibels", [0, 12])
def test_the_noise_estimate_is_within_5_db(ljspeech, tmp_path, decibels, slope):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{id}.wav" for id in ljspeech["id"]]
    hertz = np.fft.rfftfreq(2**18, 1 / RATE).clip(50)
    endless = np.fft.irfft(np.fft.rfft(rng.normal(size=2**18)) / hertz**slope)
    for source, path in zip(ljspeech["audio"], paths):
        wave = sf.read(source)[0]
        noise = np.roll(endless, rng.integers(2**18))[: len(wave)]
        noise *= wave.std() / noise.std() / 10 ** (decibels / 20)
        # An editor's padding of digital silence must not pass for a quiet room.
        sf.write(path, np.pad(wave + noise, RATE // 2), RATE, "FLOAT")

    report = tk.audit(ljspeech.with_columns(audio=paths))

    assert abs(report.measures["snr"] - decibels).max() <= 5
    assert sum(finding.kind == "noisy" for finding in report.findings) == 20
