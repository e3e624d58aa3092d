"""Pictures of speech data. Each function draws on `ax`, or on a new figure, and returns the axes.

>>> ax = lengths([120, 340, 350, 610])
>>> ax.get_title()
'4 items, from 120 to 610 frames'
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import TextToPath
from matplotlib.ticker import Formatter, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from ttskit.batching.collators import is_packed
from ttskit.display.outputs import interact, play, still
from ttskit.features.mel import resolve_mel
from ttskit.fields import PAD_VALUES, frame_field
from ttskit.files import StrPath
from ttskit.segmenting.sentences import find_pairs
from ttskit.summaries import label_names

__all__ = [
    "waveform", "mel", "alignment", "batch", "lengths", "plan", "balance", "codes", "coverage",
    "play", "interact", "still",
]  # fmt: skip

# Okabe and Ito's colours, which stay apart for colour-blind readers. Grey always means padding.
_BLUE, _ORANGE, _GREY = "#0072b2", "#e69f00", "#c8c8c8"
_IMAGE: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
_LANES = 6  # lines over which crowded symbols are spread; one that fits on none is left out


def waveform(wave: ArrayLike, sample_rate: int, *, ax: Axes | None = None) -> Axes:
    """Draw samples `(S,)` against seconds, on a scale that shows clipping."""
    ax, wave = _axes(ax, 1.8), np.asarray(wave)
    starts = np.arange(0, len(wave), max(1, len(wave) // 2000))
    low, high = np.minimum.reduceat(wave, starts), np.maximum.reduceat(wave, starts)
    ax.fill_between(starts / sample_rate, low, high, color=_BLUE, linewidth=0.5)
    top = 1.05 * max(1, -low.min(), high.max())
    ax.set(xlim=(0, len(wave) / sample_rate), ylim=(-top, top))
    ax.set(xlabel="time (s)", ylabel="amplitude")
    return ax


def mel(values: ArrayLike, *, mel: Any = None, ax: Axes | None = None) -> Axes:
    """Draw a log-mel `(T, C)` against frames, or seconds if `mel` is a preset, config or recipe."""
    ax, values = _axes(ax), np.asarray(values, dtype=np.float32)
    extent = (0, len(values) * _frame_width(mel), 0, values.shape[1])
    image = ax.imshow(values.T, origin="lower", cmap="magma", extent=extent, **_IMAGE)
    _colour_bar(ax, image, "log-mel")
    ax.set(xlabel="time (frames)" if mel is None else "time (s)", ylabel="mel band")
    return ax


def alignment(
    symbols: Sequence[str], durations: ArrayLike, *, mel: Any = None, ax: Axes | None = None
) -> Axes:
    """Mark symbols `(N,)` that last `durations` frames `(N,)`, over the axes that `mel` drew."""
    edges = np.cumsum([0, *np.asarray(durations)]) * _frame_width(mel)
    if len(symbols) != len(edges) - 1:
        raise ValueError(f"{len(symbols)} symbols need as many durations, not {len(edges) - 1}.")
    ax = _axes(ax)
    colour = "white" if ax.images else _BLUE
    ax.vlines(edges, 0, 1, transform=ax.get_xaxis_transform(), color=colour, lw=0.5, alpha=0.6)
    font = FontProperties(family=_families(symbols), size=9 if len(symbols) < 80 else 7)
    above = ax.secondary_xaxis("top")
    above.set_xticks((edges[1:] + edges[:-1]) / 2, symbols, parse_math=False, fontproperties=font)
    above.xaxis.set_major_formatter(_Lanes(symbols, font, ax))
    above.tick_params(length=0, pad=2)
    ax.set(xlim=(0, edges[-1]), xlabel="time (frames)" if mel is None else "time (s)")
    return ax


class _Lanes(Formatter):
    """Puts each label on the lowest line with room for it, at the size and zoom of each drawing."""

    def __init__(self, labels: Sequence[str], font: FontProperties, ax: Axes) -> None:
        measure = TextToPath().get_text_width_height_descent
        widths = {label: measure(label, font, False)[0] for label in set(labels)}
        self.labels, self.widths, self.ax = labels, [widths[label] for label in labels], ax

    def format_ticks(self, values: list[float]) -> list[str]:
        pixels = self.ax.transData.transform([(value, 0) for value in values])[:, 0]
        texts, free = [], [-np.inf] * _LANES
        for label, width, centre in zip(self.labels, self.widths, pixels * 72 / self.ax.figure.dpi):
            lane = next((i for i, end in enumerate(free) if end <= centre - width / 2), None)
            texts.append("" if lane is None else label + "\n" * lane)
            if lane is not None:
                free[lane] = centre + width / 2 + 2  # points
        return texts

    def __call__(self, value: float, position: int | None = None) -> str:
        return ""


def batch(batch: Mapping[str, Any], field: str = "mel", *, ax: Axes | None = None) -> Axes:
    """Draw a padded field `(B, T)` or `(B, T, C)`, one strip a row, with its padding in grey.

    A packed field is one strip, divided into its items. Without a mel, the main field is drawn.
    """
    field = frame_field(batch) or field if field == "mel" else field
    values = np.atleast_3d(batch[field].detach().cpu().float().numpy())
    unit = {"tokens": "tokens", "durations": "tokens", "targets": "tokens", "wave": "samples"}
    ax = _axes(ax, 2.4 if is_packed(batch, field) else 3.4)
    ax.set_xlabel(unit.get(field, "frames"))
    if is_packed(batch, field):
        return _packed(batch, field, values[0], ax)
    rows, width = values.shape[:2]
    padding = np.arange(width) >= batch[f"{field}_lengths"].cpu().numpy()[:, None]
    strips = np.where(padding[:, :, None], np.nan, values)[:, :, ::-1].transpose(0, 2, 1)
    colours = plt.get_cmap("magma").with_extremes(bad=_GREY)
    ax.imshow(
        strips.reshape(-1, width), cmap=colours, extent=(0, width, rows - 0.5, -0.5), **_IMAGE
    )
    ax.hlines(np.arange(1, rows) - 0.5, 0, width, color="white", linewidth=min(1.5, 30 / rows))
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set_ylabel("row of the batch")
    ax.set_title(f"{field}: {rows} rows, {padding.mean():.1%} padding (grey)", parse_math=False)
    return ax


def _packed(batch: Mapping[str, Any], field: str, values: np.ndarray, ax: Axes) -> Axes:
    """Draw values `(N, C)` above a bar for each item, which is orange where the loss counts."""
    edges, width = batch[f"{field}_offsets"].cpu().numpy(), len(values)
    ax.imshow(values.T, origin="lower", cmap="magma", extent=(0, width, 0, 1), **_IMAGE)
    ax.broken_barh(list(zip(edges, np.diff(edges))), (-0.25, 0.2), color=_BLUE)
    title = f"{field}: {len(edges) - 1:,} items packed into {width:,} {ax.get_xlabel()}"
    if field in ("tokens", "targets") and "targets" in batch:
        counts = batch["targets"][0].cpu().numpy() != PAD_VALUES["targets"]
        runs = np.flatnonzero(np.diff(counts, prepend=False, append=False)).reshape(-1, 2)
        ax.broken_barh([(a, b - a) for a, b in runs], (-0.25, 0.2), color=_ORANGE, linewidth=0)
        title += f", {counts.mean():.0%} with a loss (orange)"
    ax.vlines(edges[1:-1], -0.25, 1, color="white", linewidth=min(3, 60 / len(edges)))
    ax.set(xlim=(0, width), ylim=(-0.25, 1))
    ax.set_yticks([-0.15, 0.5], ["items", field], parse_math=False)
    ax.set_title(title, parse_math=False)
    return ax


def lengths(values: ArrayLike, *, unit: str = "frames", ax: Axes | None = None) -> Axes:
    """Draw a histogram of lengths `(n,)`, which are counted in `unit`."""
    ax, values = _axes(ax), np.asarray(values)
    ax.hist(values, bins=30, range=(0, values.max()), color=_BLUE, edgecolor="white")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    span = f"from {round(float(values.min()), 1):,g} to {round(float(values.max()), 1):,g} {unit}"
    ax.set(xlabel=f"length ({unit})", ylabel="items", title=f"{len(values):,} items, {span}")
    return ax


def plan(batches: Iterable[Sequence[int]], frames: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw index lists, such as a sampler's, as blocks of items whose lengths are `frames` `(n,)`.

    The title counts the whole epoch; the picture ends after about 400 items.
    """
    ax, frames = _axes(ax), np.asarray(frames)
    blocks = [np.sort(frames[list(indices)])[::-1] for indices in batches]
    padding = 1 - sum(b.sum() for b in blocks) / sum(len(b) * b[0] for b in blocks)
    shown = blocks[: 1 + np.searchsorted(np.cumsum([len(b) for b in blocks]), 400)]
    padded = np.concatenate([[b[0]] * len(b) + [0] for b in shown])  # 0 separates two batches
    ax.stairs(padded, fill=True, color=_GREY)
    ax.stairs(np.concatenate([[*b, 0] for b in shown]), fill=True, color=_BLUE)
    which = "batches in order" if len(shown) == len(blocks) else f"the first {len(shown)} batches"
    ax.set(xlim=(0, len(padded)), xticks=[], xlabel=f"{which}, one bar an item", ylabel="frames")
    ax.set_title(f"{len(blocks):,} batches, {padding:.1%} padding (grey)")
    return ax


def balance(labels: ArrayLike, weights: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw the 20 largest groups' shares of an epoch, without and with `weights` `(n,)`."""
    names, group, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    drawn = np.bincount(group, np.asarray(weights))
    top = np.argsort(-counts, kind="stable")[:20]
    ax, y = _axes(ax, 1.4 + 0.4 * len(top)), np.arange(len(top))
    sides = (-0.2, counts, _BLUE, "in the data"), (0.2, drawn, _ORANGE, "with the weights")
    for shift, amounts, colour, label in sides:
        bars = ax.barh(y + shift, amounts[top] / amounts.sum(), 0.4, color=colour, label=label)
        ax.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=9)
    shown = list(label_names(str(name) or "(none)" for name in names[top]).values())
    ax.set_yticks(y, shown, parse_math=False, fontfamily=_families(shown))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set(xlim=(0, 1.08), ylim=(len(top) - 0.4, -0.6), xlabel="share of an epoch's items")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)  # above the bars
    return ax


def codes(values: ArrayLike, *, fill: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw codec tokens `(T, K)` with `fill` in grey. Up to 32 steps also show their numbers."""
    values = np.asarray(values)
    grid = np.ma.masked_where(values == fill, values).reshape(len(values), -1).T
    ax = _axes(ax, 1.2 + 0.25 * len(grid))
    image = ax.imshow(grid, cmap=plt.get_cmap("viridis").with_extremes(bad=_GREY), **_IMAGE)
    _colour_bar(ax, image, "code")
    for row, step in np.argwhere(~np.ma.getmaskarray(grid)) if len(values) <= 32 else ():
        colour = "black" if grid[row, step] > np.mean(image.get_clim()) else "white"
        ax.text(step, row, grid[row, step], ha="center", va="center", color=colour, fontsize=8)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="codebook", yticks=range(len(grid)))
    return ax


def coverage(
    sentences: Sequence[str],
    text: StrPath | Iterable[str],
    language: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw how many pairs of sounds the chosen sentences cover, beside random ones of `text`."""
    pairs, unit = find_pairs(text, language)
    if strays := [sentence for sentence in sentences if sentence not in pairs]:
        raise ValueError(f"{strays[0]!r} was not chosen from this text, in this language.")
    shuffled = np.random.default_rng(0).permutation(np.array(list(pairs), object))
    ax, total = _axes(ax), sum(map(len, sentences))
    enough = shuffled[: 1 + np.searchsorted(np.cumsum(list(map(len, shuffled))), total)]
    for order, colour, label in (enough, _ORANGE, "at random"), (sentences, _BLUE, "chosen"):
        covered = accumulate((pairs[each] for each in order), lambda seen, new: seen | new)
        counts = [0, *map(len, covered)]
        ax.plot(np.cumsum([0, *map(len, order)]), counts, color=colour, label=label)
    most = len(set().union(*pairs.values()))
    ax.set(xlim=(0, total), ylim=(0, most), xlabel="characters read", ylabel=f"pairs of {unit}")
    ax.set_title(f"{len(sentences):,} sentences cover {counts[-1]:,} of the text's {most:,} pairs")
    ax.legend(loc="lower right", frameon=False)
    return ax


def _axes(ax: Axes | None, height: float = 2.8) -> Axes:
    # An opaque figure keeps black labels legible on a dark page.
    return ax or plt.subplots(figsize=(9, height), layout="constrained", facecolor="white")[1]


def _families(labels: Iterable[str]) -> list[str]:
    """Return the usual font, then installed ones for the letters that it lacks, such as Chinese."""
    families, missing = list(plt.rcParams["font.family"]), set("".join(labels)) - set("\t\n")
    usual = FT2Font(font_manager.findfont(FontProperties()))
    missing = {char for char in missing if not usual.get_char_index(ord(char))}
    # The system is asked, since matplotlib's own list lacks what was installed after its first run.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(RuntimeError, OSError):  # a font that matplotlib cannot draw
            font = FT2Font(path)
            found = {char for char in missing if font.get_char_index(ord(char))}
            if found and "lastresort" not in font.family_name.lower().replace(" ", ""):
                font_manager.fontManager.addfont(path)
                families, missing = [*families, font.family_name], missing - found
        if not missing:
            break
    return families


def _colour_bar(ax: Axes, image: Any, label: str) -> None:
    # An inset leaves the axes as wide as their neighbours, so that time lines up.
    width = 0.11 * ax.figure.dpi / ax.bbox.width
    ax.figure.colorbar(image, cax=ax.inset_axes((1 + width / 2, 0, width, 1)), label=label)


def _frame_width(mel: Any) -> float:
    """Return a frame's width on the time axis: seconds if the mel's settings are known, else 1."""
    config = None if mel is None else resolve_mel(mel)
    return config.hop_length / config.sample_rate if config else 1
