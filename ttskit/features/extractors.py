"""Extractors, which each compute one field of an item: the built-in ones, and `Feature`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from inspect import iscode
from numbers import Real
from typing import Any

import numpy as np

from ttskit.audio.clips import Span
from ttskit.errors import DataError, check_choice
from ttskit.features import durations, mel, prosody
from ttskit.features.mel import MelConfig
from ttskit.fields import Field, Item, plain

NO_KEY = "?"  # the version of a user's model without a cache key, whose values are never reused
_CODEC_BATCH = 16  # clips


@dataclass(frozen=True)
class Extractor:
    """How to compute one value of a clip. It is cached while `key` and its inputs stay the same.

    `compute` takes what `needs` names, in order: "audio" (a float32 wave at `sample_rate`, else at
    its own rate), "rate" (its own), the decoded "clip", an input of the row such as "symbols", an
    earlier value, or that value's length as "NAME_length". With a `batch_size` it takes and gives
    lists, in the caller's thread. For a cluster it must pickle.

    `fit(spans, inputs, workers)` may first learn from a bounded sample of the rows. It returns
    what it learnt as a string, which `compute` then gets as its first argument.
    """

    compute: Callable[..., Any]
    field: Field = Field()  # its padding, its axis and any choice of dtype
    version: Any = None  # for the recipe, if any
    settings: Any = None  # as JSON: whatever else the values depend on
    needs: tuple[str, ...] = ("audio",)
    sample_rate: int | None = None
    batch_size: int | None = None
    bytes_per_second: float = 0  # an estimate, for the check of free space
    fit: Callable[[list[Span], list[Item], int | None], str] | None = None
    learnt: str | None = None
    keep: bool = True  # False for a step that only feeds later extractors, and is not cached
    is_feature: bool = False  # it runs a user's `Feature`

    @property
    def key(self) -> list[Any]:
        settings = [self.learnt, self.settings] if self.fit else self.settings
        return [self.version, settings, self.needs, self.sample_rate]


def built_in(
    config: MelConfig | None,
    sample_rate: int | None,
    dtype: str,
    *,
    pitch: bool,
    energy: bool,
    wave: bool,
    codec: Any,
    timings: durations.Timings | None,
    blank: str | None,
) -> dict[str, Extractor]:
    """Return the extractors that `prepare`'s options stand for, each after those that it needs."""
    chosen = {"seconds": Extractor(_seconds, Field("number"), None, needs=("audio", "rate"))}
    if config:
        rate, frames = config.sample_rate, config.sample_rate / config.hop_length
        on_frames = partial(Extractor, sample_rate=rate, bytes_per_second=4 * frames)
        # Rounded as the mels are, so that padding equals stored silence.
        field = Field(dtype=dtype, pad=np.array(config.silence, dtype).item(), axis="frames")
        size = frames * config.n_mels * np.dtype(dtype).itemsize
        compute, settings = partial(_mel, config, dtype), asdict(config)
        chosen["mel"] = on_frames(compute, field, mel.VERSION, settings, bytes_per_second=size)
        tracks = [name for name, wanted in {"pitch": pitch, "energy": energy}.items() if wanted]
        for name in tracks:
            compute = partial(getattr(prosody, name), mel=config)
            chosen[name] = on_frames(compute, Field(axis="frames"), prosody.VERSION, settings)
        if timings:
            chosen["durations"] = _durations(config, timings, blank)
            for name in tracks:
                compute = partial(prosody.token_means, skip_zeros=name == "pitch")
                field, needs = Field(axis="tokens"), (name, "durations")
                chosen[f"token_{name}"] = Extractor(compute, field, None, prosody.VERSION, needs)
    if wave:
        size = 4 * (sample_rate or 0)
        field = Field(axis="samples")
        chosen["wave"] = Extractor(
            np.asarray, field, 1, sample_rate=sample_rate, bytes_per_second=size
        )
    if codec is not None:
        chosen["codes"] = Extractor(
            partial(_codes, codec), Field(), str(getattr(codec, "cache_key", "") or NO_KEY),
            sample_rate=codec.sample_rate, batch_size=_CODEC_BATCH, bytes_per_second=1200,
        )  # fmt: skip
    return chosen


def _durations(config: MelConfig, timings: durations.Timings, blank: str | None) -> Extractor:
    shared = partial(Extractor, field=Field(axis="tokens"), version=timings.version, settings=blank)
    needs = ("symbols", "mel_length", "seconds") + ("audio",) * timings.listens
    if timings.version.startswith("learn"):
        compute, rate = partial(durations.count_learnt_frames, config, blank), durations.LEARNT_RATE
        fit = durations.fit_aligner
        return shared(compute, needs=needs, sample_rate=rate, batch_size=64, fit=fit)
    count = partial(durations.count_frames, config, blank)
    return shared(count, needs=("timing", *needs), sample_rate=config.sample_rate)


def _seconds(wave: np.ndarray, rate: int) -> float:
    if not wave.any():
        raise DataError("The audio is silent. Record it again, or remove the row.")
    return len(wave) / rate


def _mel(config: MelConfig, dtype: str, wave: np.ndarray) -> np.ndarray:
    return mel.log_mel(wave, config.sample_rate, mel=config).astype(dtype, copy=False)


def _codes(codec: Any, waves: list[np.ndarray]) -> list[np.ndarray]:
    results = [np.asarray(plain(result)) for result in codec(waves)]
    size = getattr(codec, "codebook_size", None) or np.inf
    for codes in results:
        if codes.ndim != 2 or codes.dtype.kind not in "iu" or not codes.size:
            raise DataError(
                f"the codec gave {codes.dtype} of shape {codes.shape}. "
                "It must give integers of shape (frames, codebooks)."
            )
        if (bad := codes[(codes < 0) | (codes >= size)]).size:
            raise DataError(f"code {bad[0]} is outside a codebook of {size}.")
    return results


@dataclass(frozen=True)
class Feature:
    """A value of your own, for `prepare(features={name: feature})` or `measure`.

    `function` takes a float32 wave `(S,)` at `sample_rate` Hz (by default the store's, or else the
    clip's own) and returns a number, a vector or a sequence `(T, ...)`. With `batch_size`, it takes
    and returns a list. It is called from one thread.

    Values are cached only if there is a `cache_key`: change it whenever you edit the function.
    `axis="frames"` says that there is one value for each mel frame, and "samples" one for each
    sample of `wave`, so that batches pad and crop them together. `pad` is the padding value.

    >>> import ttskit as tk
    >>> peak = Feature(lambda wave: abs(wave).max(), cache_key="1")
    >>> tk.prepare(tk.demo_corpus()[:3], features={"peak": peak})["peak"].shape
    (3,)
    """

    function: Callable[[Any], Any]
    _: KW_ONLY
    sample_rate: int | None = None
    cache_key: Any = None
    axis: str | None = None
    pad: float = 0
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_choice("axis", self.axis, (None, "frames", "samples"))
        if not callable(self.function):
            raise TypeError(f"Feature takes a function of a wave, not {self.function!r:.60}.")
        if not isinstance(self.pad, Real):
            raise TypeError(f"pad={self.pad!r} must be a number.")
        for name in ("sample_rate", "batch_size"):
            if (value := getattr(self, name)) is not None and not value >= 1:
                raise ValueError(f"{name}={value!r} must be 1 or more.")


def from_feature(
    name: str, feature: Feature, rate: int | None = None, known: Sequence[str] = ()
) -> Extractor:
    """Return a feature's extractor. `known` lists the store's fields that come before it."""
    if not isinstance(feature, Feature):
        raise TypeError(f"features= takes a tk.Feature under each name, not {feature!r:.60}.")
    anchors = {None: [], "frames": ["mel", "codes"], "samples": ["wave"]}[feature.axis]
    anchor = [f"{each}_length" for each in anchors if each in known][:1]
    if known and anchors and not anchor:
        raise ValueError(f"{name!r} has axis={feature.axis!r}, so the store needs a {anchors[0]}.")
    return Extractor(
        partial(_call_feature, name, feature), Field(pad=feature.pad, axis=feature.axis),
        NO_KEY if feature.cache_key is None else f"key {feature.cache_key}",
        _name_function(feature.function), needs=("audio", *anchor),
        sample_rate=feature.sample_rate or rate, batch_size=feature.batch_size or 1,
        is_feature=True,
    )  # fmt: skip


def _name_function(function: Any) -> str:
    """Return a function's qualified name. Lambdas have none, so their code tells them apart."""
    while isinstance(function, partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    name = f"{getattr(named, '__module__', '')}.{named.__qualname__}"
    if name.endswith("<lambda>"):
        code = function.__code__
        name += repr([code.co_code, code.co_names, [c for c in code.co_consts if not iscode(c)]])
    return name.replace("__mp_main__", "__main__")  # a script's name in a spawned process


def _call_feature(name: str, feature: Feature, waves: list[Any], steps: Any = ()) -> list[Any]:
    try:
        found = list(feature.function(waves)) if feature.batch_size else [feature.function(*waves)]
    except Exception as error:
        raise DataError(f"the feature {name!r} raised {type(error).__name__}: {error}") from error
    results = []
    for value in map(plain, found):
        array = np.array(value if isinstance(value, np.ndarray | int | float) else None)
        if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
            raise DataError(f"the feature {name!r} gave {value!r:.60}. It must give real numbers.")
        results.append(
            array.astype(np.float32) if array.ndim and array.dtype.kind == "f" else array
        )
        if not np.isfinite(results[-1]).all():
            raise DataError(f"the feature {name!r} gave NaN or infinity. Fix it, or the clip.")
    for array, count in zip(results, steps):
        if array.shape[:1] != (count,):
            raise DataError(
                f"the feature {name!r} gave the shape {array.shape} for {count} "
                f"{feature.axis}. Give a step for each, with time as the first axis."
            )
    return results
