"""From speech recordings to checked, balanced, padded batches on the device."""

import typing

from ttskit.batching import codebooks, transforms
from ttskit.batching.balancers import balance
from ttskit.batching.collators import Batch, collate
from ttskit.batching.loader import Loader
from ttskit.batching.prefetcher import Prefetcher
from ttskit.batching.samplers import BucketSampler
from ttskit.batching.stream import TextStream
from ttskit.checkpoints import average_checkpoints, latest_checkpoint
from ttskit.corpus import Corpus, read_corpus
from ttskit.corpus.joining import concat
from ttskit.datasets.fastspeech import FastSpeechDataset
from ttskit.datasets.lm import TextDataset
from ttskit.datasets.speech_lm import SpeechLMDataset
from ttskit.datasets.tokens import TokenTTSDataset
from ttskit.datasets.waves import WaveDataset
from ttskit.demo import demo_corpus
from ttskit.errors import DataError
from ttskit.features import durations, scores
from ttskit.features.extractors import Feature
from ttskit.features.inversion import griffin_lim
from ttskit.features.measuring import measure
from ttskit.features.mel import MelConfig, log_mel
from ttskit.features.recognition import transcribe
from ttskit.features.speakers import find_speakers
from ttskit.quality.auditing import audit
from ttskit.quality.evaluation import evaluate, with_audio
from ttskit.quality.review import Review
from ttskit.segmenting.recordings import segment
from ttskit.segmenting.sentences import choose_sentences
from ttskit.store.preparing import prepare
from ttskit.store.store import Store, open_store
from ttskit.store.writing import write_store
from ttskit.text import tokenizer
from ttskit.text.speech_format import SpeechFormat

if typing.TYPE_CHECKING:
    from ttskit.display import plots
    from ttskit.display.booth import record
    from ttskit.display.comparing import compare
    from ttskit.display.widgets import explore

__version__ = "0.3.0"
__all__ = [
    "Corpus", "read_corpus", "concat", "demo_corpus", "segment", "transcribe", "find_speakers",
    "choose_sentences", "record",
    "audit", "Review", "explore", "with_audio", "evaluate", "compare",
    "MelConfig", "log_mel", "griffin_lim", "tokenizer", "measure",
    "Store", "prepare", "Feature", "write_store", "open_store",
    "Batch", "collate", "BucketSampler", "balance", "Loader", "Prefetcher",
    "FastSpeechDataset", "TokenTTSDataset", "SpeechLMDataset", "SpeechFormat",
    "TextDataset", "TextStream",
    "WaveDataset", "average_checkpoints", "latest_checkpoint", "DataError",
    "codebooks", "durations", "plots", "scores", "transforms",
]  # fmt: skip


def __getattr__(name: str) -> typing.Any:
    # These bring in matplotlib and ipywidgets, which a training job does not need.
    if name not in ("compare", "explore", "plots", "record"):
        raise AttributeError(f"module 'ttskit' has no attribute {name!r}")
    from ttskit.display import booth, comparing, plots, widgets

    widget = {"compare": comparing.compare, "explore": widgets.explore, "record": booth.record}
    return widget.get(name, plots)


def __dir__() -> list[str]:
    return __all__
