"""The README of an export, and Piper's own trainer run by it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.support import child_env
from ttskit.corpus.table import Skipped, with_provenance


@pytest.fixture
def corpus(tmp_path):
    """Clips of 6, 12 and 18 s, of which ann says the first two."""
    for n in 1, 2, 3:
        soundfile.write(tmp_path / f"{n}.wav", np.sin(np.arange(48_000 * n) / 9) / 2, 8000)
    return tk.Corpus({
        "audio": [tmp_path / f"{n}.wav" for n in (1, 2, 3)],
        "text": ["It's one.", "Two.", "Three."],
        "speaker": ["ann", "ann", "b|<b>"],
        "language": "no",
        "split": ["train", "train", "test"],
        "transcribed_by": ["", "whisper-small", ""],
    })  # fmt: skip


def card(corpus, folder, **options):
    corpus.export(folder, **options)
    return (folder / "README.md").read_text(encoding="utf-8")


def test_the_card_tells_what_is_known_and_guesses_nothing(corpus, tmp_path):
    lost = [Skipped("", "no speech", "/private/a.mp3", None, "heard: secret", 60, 150)] * 2
    text = card(with_provenance(corpus, None, lost), tmp_path / "set", level_db=-23)
    for fact in (
        "3 clips of speech, 0.6 min in all, from 6.0 to 18.0 s long",
        "8,000 Hz",
        "-23 dBFS",
        "| ann | 2 | 0.3 |",
        r"| b\|&lt;b&gt; | 1 | 0.3 |",
        "| no | 3 | 0.6 |",
        "| test | 1 | 0.3 |",
        "| written by the recogniser whisper-small | 1 | 0.2 |",
        "| no speech | 2 | 3.0 |",
        "recordings and the texts:** _to fill in_",
    ):
        assert fact in text
    assert not re.search(f"secret|private|trimmed|{re.escape(str(tmp_path))}", text)
    assert len(tk.read_corpus(tmp_path / "set")) == 3


@pytest.mark.slow
def test_datasets_loads_a_parquet_export_by_its_card(corpus, tmp_path):
    datasets, hub = pytest.importorskip("datasets"), pytest.importorskip("huggingface_hub")
    folder = tmp_path / "a: set"
    about = hub.DatasetCard(card(corpus, folder, format="parquet", val=0.5)).data
    assert (about.language, about.license, about.pretty_name) == (["nb"], None, "a: set")
    loaded = datasets.load_dataset(str(folder.rename(tmp_path / "set")), cache_dir=tmp_path / "hf")
    assert loaded.num_rows == {"train": 1, "validation": 1, "test": 1}
    assert list(loaded["test"]["text"]) == ["Three."]


@pytest.mark.parametrize(
    ("language", "voice"),
    [
        ("fr-FR", "fr"),
        ("en-GB", "en"),
        ("en", "en-us"),
        ("zh", "cmn"),
        ("no", "nb"),
        ("", "LANGUAGE"),
    ],
)
def test_pipers_command_fits_the_folder(corpus, tmp_path, language, voice):
    rows = corpus.with_columns(language=language, split="train")
    text = card(rows, tmp_path / "voice", format="piper", sample_rate=16_000)
    assert f"espeak_voice {voice} --model.sample_rate 16000 --model.num_speakers 2" in text
    assert ("replace LANGUAGE" in text) == (not language)


@pytest.mark.filterwarnings("ignore:.*cannot use exported")
@pytest.mark.parametrize("format", ["f5", "xtts", "gpt_sovits"])
def test_each_trainers_commands_name_its_lists(corpus, tmp_path, format):
    folder, rows = tmp_path / "my voice", corpus.with_columns(language="zh", speaker="ann")
    commands = card(rows, folder, format=format).split("## Train")[1]
    lists = [path.name for path in folder.glob("[mt]*")]
    assert lists and all(name in commands for name in lists) and str(tmp_path) not in commands


# Piper's wheel lacks this compiled function, which a clone builds: the best monotonic path.
MONOTONIC_ALIGN = """
import sys, types
import numpy as np

def maximum_path_c(paths, scores, frames, tokens):
    for path, score, t, n in zip(paths, scores, frames, tokens):
        best = np.full((t + 1, n + 1), -np.inf)
        best[0, 0] = 0
        for y in range(t):
            best[y + 1, 1:] = score[y, :n] + np.maximum(best[y, 1:], best[y, :-1])
        for y in range(t - 1, -1, -1):
            path[y, n - 1] = 1
            n -= best[y, n - 1] > best[y, n]

name = "piper.train.vits.monotonic_align.monotonic_align"
sys.modules[name] = sys.modules[f"{name}.core"] = types.ModuleType(name)
sys.modules[name].maximum_path_c = maximum_path_c
"""


def train_piper(tmp_path):
    """Run the README's commands, after its installation, for one step."""
    demo = tk.demo_corpus()
    shortest = demo[np.argsort(demo["seconds"])[:30]]
    text = card(shortest, tmp_path / "my voice", format="piper")
    assert "--model.num_speakers 1 " not in text
    _, train, speak = re.findall(r"```sh\n(.*?)\n```", text, re.DOTALL)
    train += " --data.batch_size 2 --trainer.max_epochs 1 --trainer.limit_train_batches 2"
    (tmp_path / "sitecustomize.py").write_text(MONOTONIC_ALIGN, encoding="utf-8")
    env = child_env(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
        ORT_DISABLE_TELEMETRY="1",
    )
    script = f"{train}\n{speak}"
    subprocess.run(["bash", "-ec", script], cwd=tmp_path / "my voice", env=env, check=True)
    wave, rate = soundfile.read(tmp_path / "my voice/training/hello.wav")
    assert rate == 22_050 and len(wave) > rate / 10 and np.abs(wave).max() > 0.1
    assert len(tk.read_corpus(tmp_path / "my voice")) == 30


if os.environ.get("TTSKIT_STRESS"):  # it takes a minute or two and 4 GB of memory
    test_piper_trains_by_the_readme_and_its_voice_speaks = train_piper
