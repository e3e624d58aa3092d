import pickle
import shutil
import tarfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import DataLoader, Subset

import ttskit as tk
from tests.toys import assert_all_same
from ttskit import audio

RATE = 16_000


def hiss(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, (round(seconds * RATE), 1))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for n in range(12):
        soundfile.write(tmp_path / f"clips/{n:02}.wav", hiss(0.1 + n / 20, n), RATE)
    return tmp_path / "clips"


def crops(loader):
    return {id: int(start) for b in loader for id, start in zip(b["id"], b["wave_start"])}


@pytest.mark.parametrize("rate", [RATE, 22_050, 8000])
@pytest.mark.parametrize("kind", ["wav", "float.wav", "deep.flac", "flac", "mp3", "ogg"])
def test_a_crop_is_that_part_of_the_whole_clip_wherever_it_lies(tmp_path, kind, rate):
    path, subtype = tmp_path / f"a.{kind}", {"float.wav": "FLOAT", "deep.flac": "PCM_24"}.get(kind)
    soundfile.write(path, hiss(0.7), RATE, subtype)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(path, path.name)
    pq.write_table(pa.table({"audio": [path.read_bytes()]}), tmp_path / "a.parquet")
    sources = [path, f"{tmp_path}/a.tar#{path.name}", f"{tmp_path}/a.parquet#audio:0"]
    times = {"start": [None] * 3 + [0.2] * 3, "end": [None] * 3 + [0.6, None, 0.9]}
    corpus = tk.Corpus({"id": list("abcdef"), "audio": sources * 2, **times})
    samples = soundfile.read(path, dtype="float32")[0]
    for seconds in 0.25, None:
        for row, item in enumerate(data := tk.WaveDataset(corpus, rate, seconds)):
            clip = [samples, samples[3200:9600], samples[3200:]][(row > 2) + (row > 3)]
            expected = soxr.resample(clip, RATE, rate) if rate != RATE else clip
            expected = expected[item["wave_start"] :][: seconds and round(seconds * rate)]
            assert len(item["wave"]) == data.lengths("wave")[row] == len(expected)
            np.testing.assert_allclose(item["wave"], expected, atol=2e-5)


def test_one_channel_of_a_file_and_the_mix_of_both(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", hiss(0.5) * [1, 0.8], RATE)
    both = soundfile.read(path, dtype="float32")[0]
    corpus = tk.Corpus({"id": ["a", "b"], "audio": [path, f"{path}#channel=1"]})
    for item, whole in zip(tk.WaveDataset(corpus, RATE, 0.1), [both.mean(1), both[:, 1]]):
        np.testing.assert_array_equal(item["wave"], whole[item["wave_start"] :][:1600])


def test_a_wav_with_a_note_before_its_samples_is_read_by_offset(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", RATE, 1) as file:
        file.software = "more data"
        file.write(hiss(0.2))
    assert audio.decoding.locate_samples(str(path))[1] == path.stat().st_size - 6400 > 44
    np.testing.assert_array_equal(tk.WaveDataset(path, RATE)[0]["wave"], soundfile.read(path)[0])


def test_a_crop_follows_from_seed_epoch_and_id(folder):
    data = tk.WaveDataset(folder, RATE, 0.1)
    loader = tk.Loader(data, batch_size=5, seed=3)
    first, second = crops(loader), crops(loader)
    other_seed = crops(tk.Loader(data, batch_size=5, seed=4))
    assert all(len({first[id], second[id], other_seed[id]}) == 3 for id in sorted(first)[1:])
    sampler = tk.BucketSampler(data.lengths("wave"), batch_size=2, seed=3)
    assert crops(DataLoader(data, batch_sampler=sampler, collate_fn=tk.collate)) == first
    for part in tk.WaveDataset(data.corpus[[7, 2]], RATE, 0.1), Subset(data, [7, 2]):
        assert crops(tk.Loader(part, batch_size=1, seed=3)).items() <= first.items()
    data.set_epoch(1)
    later = tk.Loader(data, batch_size=4)
    later.set_epoch(1)
    assert crops(later) == {item["id"]: item["wave_start"] for item in data}


def test_every_start_occurs(folder):
    data, starts = tk.WaveDataset(folder, RATE, 1598 / RATE), set()
    for epoch in range(40):
        data.set_epoch(epoch)
        starts.add(data[0]["wave_start"])
    assert starts == {0, 1, 2}


def test_caps_weights_and_ranks_hold(folder):
    data = tk.WaveDataset(folder, 22_050, 0.4)
    ranks = [list(tk.Loader(data, max_frames=20_000, rank=r, world_size=2)) for r in (0, 1)]
    batches = ranks[0] + ranks[1]
    assert len(ranks[0]) == len(ranks[1]) and max(b["wave"].numel() for b in batches) <= 20_000
    assert sorted(id for b in batches for id in b["id"]) == data.corpus["id"].tolist()
    assert not any(b["wave"][~b.mask("wave")].any() for b in batches)
    weighted = tk.Loader(data, batch_size=12, weights=[1, 2] + [0] * 10, pad_to=8820).peek()
    assert sorted(weighted["id"]) == ["00"] * 4 + ["01"] * 8 and weighted["wave"].shape[1] == 8820


def test_a_vocoders_loader_resumes_bit_for_bit_after_a_move(data, tmp_path, monkeypatch):
    monkeypatch.setenv("TTSKIT_CACHE", str(tmp_path / "cache"))
    shutil.copytree(data / "common_voice/en/clips", tmp_path / "moved")
    before = sorted(tmp_path.rglob("*"))

    def open_loader(folder, workers):
        t = tk.transforms
        waves = tk.WaveDataset(tk.read_corpus(folder, text=False), 22_050, seconds=0.5)
        rooms, noises = t.Reverb(data / "rooms", p=0.5), t.Noise(data / "sounds", p=0.7)
        augment = t.Compose(t.Gain(-6, 12), rooms, noises, t.Mel("hifigan"))
        return tk.Loader(waves, batch_size=3, transform=augment, workers=workers, seed=5)

    whole = open_loader(data / "common_voice/en/clips", 0)
    stopped = pickle.loads(pickle.dumps(open_loader(data / "common_voice/en/clips", 1)))
    expected, found = [*whole, *whole], list(islice(stopped, 2))
    resumed = open_loader(tmp_path / "moved", 3)
    resumed.load_state_dict(stopped.state_dict())
    assert_all_same([*found, *resumed, *resumed], expected)
    assert expected[0]["mel"].shape[1:] == (43, 80) and sorted(tmp_path.rglob("*")) == before


def test_a_crop_far_into_an_mp3_does_not_depend_on_earlier_reads(tmp_path, monkeypatch):
    for name, value in {"_FAR": 1, "_RUN_UP": 8000, "_WORTH_KEEPING": 0.1}.items():
        monkeypatch.setattr(audio.decoding, name, value)
    soundfile.write(path := tmp_path / "a.mp3", hiss(3), RATE)
    corpus = tk.Corpus({"audio": [path] * 2, "start": [1.0, 2.5], "end": [1.4, 2.9]})
    data = tk.WaveDataset(corpus, RATE)
    alone = data[1]["wave"]
    corpus.load_audio(0)  # which leaves the recording open
    np.testing.assert_array_equal(data[1]["wave"], alone)
    np.testing.assert_allclose(alone, soundfile.read(path)[0][40_000:46_400], atol=1e-6)


def test_a_subclass_gives_its_own_items(folder):
    class Silent(tk.WaveDataset):
        def __getitem__(self, index):
            return {"wave": 0 * super().__getitem__(index)["wave"]}

    assert (
        tk.Loader(Silent(folder, RATE, 0.1), batch_size=2)
        .peek()["wave"]
        .equal(torch.zeros(2, 1600))
    )


def test_mistakes_are_named(folder):
    data = tk.WaveDataset(folder, RATE)
    state = tk.Loader(data, batch_size=2).state_dict()
    renamed = tk.WaveDataset(data.corpus.with_columns(id=data.corpus["id"][::-1]), RATE)
    (folder / "03.wav").write_bytes((folder / "00.wav").read_bytes())
    (folder / "04.wav").unlink()
    faults = {
        "belongs to other data": lambda: tk.Loader(renamed, batch_size=2).load_state_dict(state),
        "id '03'.* no longer holds 4000 samples": lambda: data[3],
        "id '04'.* no audio file": lambda: data[4],
        "id '04'.* no audio": lambda: tk.WaveDataset(data.corpus, RATE),
        "id '00'.* has no segment": lambda: tk.WaveDataset(
            data.corpus[:1].with_columns(start=5), RATE
        ),
        "corpus is empty": lambda: tk.WaveDataset(data.corpus[:0], RATE),
        "seconds=0 above 0": lambda: tk.WaveDataset(data.corpus, RATE, 0),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
