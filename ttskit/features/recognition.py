"""Speech recognition: any recogniser as an extractor, and `transcribe`."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ttskit import audio
from ttskit.audio.levels import frame_power
from ttskit.audio.speech import has_speech
from ttskit.corpus import Corpus
from ttskit.corpus.table import where
from ttskit.errors import DataError, require
from ttskit.features.extractors import NO_KEY, Extractor
from ttskit.features.measuring import measure_clips
from ttskit.features.whisper import MAX_TOKENS, RATE, FasterWhisper, TorchWhisper, Whisper
from ttskit.parallel import resolve_device
from ttskit.text.languages import match_language, parse_language

# A model's name or folder, a transformers pipeline, a faster-whisper model or a function.
Asr = str | os.PathLike[str] | Callable[..., Any] | object
Hear = Callable[[list[np.ndarray]], list[tuple[str, bool]]]  # to texts, and whether each is whole

VERSION = 2  # raise it when a model would hear other words, so that cached transcripts are redone
_BATCH = 16  # clips
_MAX_SECONDS = 30  # the most that Whisper takes at once
_MIN_SECONDS = 4  # a text that does not end for so little speech is a loop, so halving is no help


def transcribe(corpus: Corpus, asr: Asr, *, speech: bool = True) -> Corpus:
    """Return the corpus with its empty texts filled in by a speech recogniser.

    `asr` is a model's name or folder, a transformers pipeline, a faster-whisper model, or a
    function from `{"raw": wave, "sampling_rate": 16000}` to a string or `{"text": ...}`. Whisper is
    told each row's `language`. Transcripts are cached when `asr` is a name or a folder. The column
    `transcribed_by` names the recogniser in the rows that it filled.

    A recogniser invents words for music and noise, so a clip without speech stays empty, with a
    warning. `speech=False` skips that check, as singing or whispering may need.

    >>> from ttskit import demo_corpus
    >>> corpus = demo_corpus()[:2].with_columns(text=["Typed.", ""])
    >>> list(transcribe(corpus, lambda inputs: "Heard.")["text"])
    ['Typed.', 'Heard.']
    """
    texts, extractors = corpus["text"], {"heard": recognizer(asr)}
    wanted = np.array([not text.strip() for text in texts], bool)
    if speech:
        detector = {"spoken": Extractor(has_speech, version=1, needs=("audio", "rate"))}
        spoken = measure_clips(corpus[wanted], detector, label="Finding speech")["spoken"]
        if len(unspoken := np.flatnonzero(wanted)[~np.array(spoken, bool)]):
            warnings.warn(
                f"No speech in {len(unspoken):,} of {len(spoken):,} clips, whose texts stay empty. "
                f"The first: {where(corpus, unspoken[0])}. speech=False transcribes them too.",
                stacklevel=2,
            )
        wanted[unspoken] = False
    texts[wanted] = measure_clips(corpus[wanted], extractors, label="Transcribing")["heard"]
    earlier = corpus["transcribed_by"] if "transcribed_by" in corpus.columns else ""
    names = np.where(wanted, name_of(asr), earlier)
    return corpus.with_columns(text=texts, transcribed_by=names)


def name_of(asr: Asr) -> str:
    """Return a recogniser's name for the `transcribed_by` column, such as "whisper-small"."""
    if _find_faster_whisper(asr):
        return "faster-whisper"  # its models do not keep their names
    if not isinstance(asr, str | os.PathLike):
        model = getattr(getattr(asr, "model", None), "name_or_path", "")
        asr = model or getattr(asr, "__name__", type(asr).__name__)
    return os.path.basename(os.path.abspath(asr))


def _find_faster_whisper(asr: Asr) -> Any:
    """Return the `WhisperModel` that `asr` is, or that its `BatchedInferencePipeline` holds."""
    return next((x for x in (asr, getattr(asr, "model", None)) if hasattr(x, "hf_tokenizer")), None)


def recognizer(asr: Asr) -> Extractor:
    """Return the extractor of a clip's transcript. Run it as "heard", so that the cache is shared.

    A named model is loaded only when a clip's transcript is not in the cache.
    """
    # A batch size also keeps it in the caller's thread: a model is not safe across threads.
    extractor = partial(Extractor, needs=("audio", "rate", "language"), batch_size=_BATCH)
    if isinstance(asr, str | os.PathLike):
        name = os.path.expanduser(asr)
        # A model in a folder may be trained further, so its files' times are part of the cache key.
        files = sorted(Path(name).iterdir()) if os.path.isdir(name) else []
        state = repr([(str(file.resolve()), file.stat().st_mtime_ns) for file in files])
        compute = partial(_hear_by_name, name, state)
        return extractor(compute, version=VERSION, settings=[name, state])
    if model := _find_faster_whisper(asr):
        return extractor(partial(_hear_all, FasterWhisper(model)), version=NO_KEY)
    if callable(asr):
        size = _BATCH if _is_whisper_pipeline(asr) else 1
        return extractor(partial(_hear_all, asr), version=NO_KEY, batch_size=size)
    raise TypeError(
        f"asr={asr!r} is not a speech recogniser. Give a model's name, such as "
        "'openai/whisper-small', a transformers pipeline, a faster-whisper model or a function."
    )


def _is_whisper_pipeline(asr: Asr) -> bool:
    return getattr(asr, "type", None) == "seq2seq_whisper"


def _hear_by_name(name: str, state: str, *clips: list[Any]) -> list[str]:
    with _quiet(name):
        return _hear_all(_load(name, state), *clips)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """Hold back transformers' advice on settings, which a user who gave only a name cannot take."""
    logging = require("transformers", f"asr={name!r}").utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging._tqdm_active = False  # `disable_progress_bar` would hide a download's progress too
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging._tqdm_active = bars


@lru_cache(maxsize=1)
def _load(name: str, state: str) -> Any:
    from transformers import pipeline

    try:
        # Greedy search: the default of five beams costs several times as much.
        asr = pipeline(
            "automatic-speech-recognition", name, device=resolve_device("auto"), num_beams=1
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"asr={name!r} cannot be loaded. Check the name, as in 'openai/whisper-small', and "
            f"download it while online (hf download {name}), or give the folder that holds it. "
            f"transformers says: {str(error).splitlines()[0]}"
        ) from error
    if asr.device.type == "cpu":
        asr.model.float()  # half precision is several times slower there
    elif _is_whisper_pipeline(asr):
        asr.model.half()
    return TorchWhisper(asr) if _is_whisper_pipeline(asr) else asr


def _hear_all(asr: Any, waves: list[np.ndarray], rates: list[int], tags: list[str]) -> list[str]:
    """Return what a recogniser hears in each mono wave `(samples,)`, given its language tag."""
    rate = getattr(getattr(asr, "feature_extractor", None), "sampling_rate", RATE)
    texts = dict[int, str]()
    for tag in dict.fromkeys(tags):
        rows = [row for row in range(len(tags)) if tags[row] == tag]
        hear = asr.hear if isinstance(asr, Whisper) else partial(_call, asr, rate)
        hear = partial(hear, language=_choose_language(asr, tag))
        some = [audio.resample(waves[row], rates[row], rate) for row in rows]
        texts |= zip(rows, _hear_whole(hear, some, rate))
    return [texts[row] for row in range(len(tags))]


def _hear_whole(hear: Hear, waves: list[np.ndarray], rate: int) -> list[str]:
    """Return each wave's text. One with too many seconds or tokens is heard in two parts."""
    fitting = {i: wave for i, wave in enumerate(waves) if len(wave) <= _MAX_SECONDS * rate}
    found = dict(zip(fitting, hear(list(fitting.values())))) if fitting else {}
    texts = []
    for i, wave in enumerate(waves):
        text, whole = found.get(i, ("", False))
        if not whole and len(wave) > _MIN_SECONDS * rate:
            text = " ".join(_hear_whole(hear, _split_in_pause(wave, rate), rate))
        texts.append(text.strip())
    return texts


def _split_in_pause(wave: np.ndarray, rate: int) -> list[np.ndarray]:
    """Split a wave in the quietest 0.2 s of its middle third."""
    third = len(wave) // 3
    power, hop = frame_power(wave[third : 2 * third], rate)
    return np.split(wave, [third + (np.convolve(power, np.ones(20), "valid").argmin() + 10) * hop])


def _call(
    asr: Any, rate: int, waves: list[np.ndarray], language: str | None
) -> list[tuple[str, bool]]:
    """Hear waves with a user's pipeline or function, just as it was set up."""
    inputs = [{"raw": wave, "sampling_rate": rate} for wave in waves]
    options = {"generate_kwargs": {"language": language}} if language else {}
    if not _is_whisper_pipeline(asr):
        return [(_text_of(asr, asr(each, **options)), True) for each in inputs]
    texts = [result["text"] for result in asr(inputs, **options)]
    return [(text, len(asr.tokenizer.tokenize(text)) < MAX_TOKENS) for text in texts]


def _text_of(asr: Asr, result: object) -> str:
    if isinstance(text := result.get("text") if isinstance(result, Mapping) else result, str):
        return text
    raise TypeError(
        f"The recogniser {name_of(asr)!r} returned {result!r:.60}. It must return a string or "
        "{'text': string}, and '' where it hears no words."
    )


def _choose_language(asr: Any, language: str) -> str | None:
    """Return the code to tell Whisper for a clip's language, unless it was set up with one."""
    config = getattr(getattr(asr, "model", None), "generation_config", None)
    given = getattr(asr, "_forward_params", {})  # where a pipeline keeps its `generate_kwargs`
    preset = getattr(config, "language", None) or "language" in given
    multilingual = getattr(config, "is_multilingual", True)
    tokens = getattr(config, "lang_to_id", None) if multilingual else ["en"]
    tokens = asr.languages if isinstance(asr, FasterWhisper) else tokens
    if not parse_language(language).code or preset or not tokens:
        return None
    if code := match_language(language, [token.strip("<|>") for token in tokens]):
        return code if multilingual else None
    problem = f"The recogniser {name_of(asr)!r} does not list the language {language!r}"
    if re.search("openai(/|--)whisper", getattr(asr.model, "name_or_path", "")):
        raise DataError(f"{problem}, so it would write wrong texts. Use a model trained on it.")
    # A fine-tuned model keeps OpenAI's list, whatever language it has learnt since.
    warnings.warn(f"{problem}. Unless it was fine-tuned on it, its texts are wrong.", stacklevel=1)
    return None
