"""One clip as the explorer shows it: its sound with some context, its mel and its symbols."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import soundfile
from matplotlib.figure import Figure
from matplotlib.image import imsave

from ttskit import audio
from ttskit.audio import identity, sources
from ttskit.display import plots
from ttskit.display.plots import _frame_width
from ttskit.errors import DataError
from ttskit.features.mel import MelConfig, log_mel, resolve_mel
from ttskit.quality.following import Decision

_AROUND = 2  # seconds of the recording on each side of a segment
_LONGEST = 300  # seconds sent to the browser
_WIDEST = 16_000  # pixels of an image that every browser draws


@dataclass
class View:
    """What can be heard and seen of a clip. Times are seconds into its recording."""

    start: float = 0
    end: float = 0
    config: MelConfig = resolve_mel("hifigan")
    wave: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    rate: int = 1
    wave_at: float = 0
    length: float = 0  # of the recording, or 0 if the clip cannot be cut
    mel: np.ndarray | None = None
    mel_at: float = 0
    symbols: list[str] = field(default_factory=list)
    durations: Any = ()
    problem: str = ""
    line: str = ""  # of a manifest, for a row that was not read


def load(item: dict[str, Any], recipe: dict[str, Any], decision: Decision) -> View:
    """Return the view of a corpus's row or a store's item, wide enough for its moved cut too."""
    start, end = (float(np.nan_to_num(item.get(name) or 0)) for name in ("start", "end"))
    config = resolve_mel(recipe if recipe.get("mel") else "hifigan")
    view = View(start, end, config, mel=item.get("mel"), mel_at=start)
    stored_rate = recipe.get("sample_rate") or item.get("sample_rate")
    try:
        _listen(view, item["audio"], decision)
    except DataError as error:
        if "wave" in item and stored_rate:
            view.wave, view.rate, view.wave_at = item["wave"], int(stored_rate), start
        else:
            view.problem = str(error)
            _salvage(view, item["audio"])
        view.end = start + len(view.wave) / view.rate
    view.wave = np.nan_to_num(np.asarray(view.wave, np.float32), posinf=0, neginf=0)
    if view.mel is None:
        with suppress(DataError):  # too short for one frame
            view.mel, view.mel_at = log_mel(view.wave, view.rate, mel=config), view.wave_at
    frames = len(item["mel"]) if "mel" in item else (view.end - start) / _frame_width(view.config)
    symbols, durations = str(item.get("phonemes") or "").split(), item.get("durations", np.nan)
    if recipe.get("text") and "tokens" in item:
        symbols = [recipe["text"]["symbols"][token] for token in item["tokens"]]
    if np.shape(durations) == (len(symbols),) and abs(np.sum(durations) - frames) < 2:
        view.symbols, view.durations = symbols, durations
    return view


@lru_cache(maxsize=16)  # a recording whose header gives no length is decoded to find it
def _read_length(source: str, stamp: tuple[int, int]) -> float:
    samples, rate, _ = audio.read_header(source)
    return samples / rate


def _listen(view: View, source: str, decision: Decision) -> None:
    length = _read_length(source, identity.stamp(identity.stat(source)))
    view.end = view.end or length
    first = max(min(view.start, decision.get("start", np.inf), length) - _AROUND, 0)
    last = min(max(view.end, decision.get("end", 0)) + _AROUND, length)
    clip = audio.decode(source, start=first, end=min(last, first + _LONGEST))
    try:
        view.wave = clip.mono()
    except DataError as error:
        view.wave, view.problem = clip.samples[:, 0], f"{error} You hear the first channel."
    view.rate, view.wave_at, view.length = clip.rate, first, length
    if last > first + _LONGEST:
        view.length, view.problem = 0, f"Only the first {_LONGEST // 60} minutes are shown."


def _salvage(view: View, source: str) -> None:
    """Take the first channel of a damaged file, as far as libsndfile reads it."""
    blocks, address = [view.wave], sources.parse(source)
    with suppress(RuntimeError, OSError, ValueError):
        file, offset, size = sources.open_bytes(source, address)
        with file, soundfile.SoundFile(sources.Window(file, offset, size)) as sound:
            view.rate, view.wave_at = sound.samplerate, view.start
            seconds = min(view.end - view.start if view.end else np.inf, _LONGEST)
            sound.seek(round(view.start * view.rate))
            for _ in range(round(seconds * 20)):
                blocks.append(sound.read(view.rate // 20, "float32", always_2d=True)[:, 0])
    view.wave = np.concatenate(blocks)


def to_message(view: View) -> tuple[dict[str, Any], list[bytes]]:
    """Return a view for the browser: its facts, then 16-bit samples and a PNG of the mel."""
    rate = int(np.clip(view.rate, 8000, 96_000))  # which every browser plays
    wave = audio.resample(view.wave, view.rate, rate) if len(view.wave) else view.wave
    samples = (wave / np.abs(wave).max(initial=1) * 32767).astype("<i2")
    picture, frames = io.BytesIO(), 0 if view.mel is None else len(view.mel)
    if view.mel is not None and frames:
        columns = np.asarray(view.mel[:: frames // _WIDEST + 1], np.float32).T
        imsave(picture, columns, cmap="magma", origin="lower", pil_kwargs={"compress_level": 1})
    facts = {
        "rate": rate,
        "wave": [view.wave_at, view.wave_at + len(wave) / rate],
        "mel": [view.mel_at, view.mel_at + frames * _frame_width(view.config)],
        "cut": [view.start, view.end],
        "length": view.length,
        "symbols": view.symbols,
        "edges": (
            view.start + np.cumsum([0, *view.durations]) * _frame_width(view.config)
        ).tolist(),
        "problem": view.problem,
        "line": view.line,
    }
    return facts, [samples.tobytes(), picture.getvalue()]


def to_figure(view: View) -> Figure | None:
    """Return the clip's waveform, mel and symbols, for viewers that run no widgets."""

    def within(values: np.ndarray, at: float, step: float) -> np.ndarray:
        first = round((view.start - at) / step)
        return values[first : round((view.end - at) / step) if len(view.wave) else None]

    wave = within(view.wave, view.wave_at, 1 / view.rate)
    mel = () if view.mel is None else within(view.mel, view.mel_at, _frame_width(view.config))
    if not len(wave) and not len(mel):
        return None
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(1, 2))
    if len(wave):
        plots.waveform(wave, view.rate, ax=above).set_xlabel("")
    if len(mel):
        plots.mel(mel, mel=view.config, ax=below)
        if view.symbols:
            plots.alignment(view.symbols, view.durations, mel=view.config, ax=below)
    return figure
