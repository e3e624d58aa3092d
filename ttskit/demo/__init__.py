"""A small corpus of synthetic speech that ships with the package. See README.md beside this."""

import json
from pathlib import Path

from ttskit.corpus import Corpus

_FOLDER = Path(__file__).resolve().parent


def demo_corpus(*, held_out: bool = False) -> Corpus:
    """Return 13 minutes of synthetic English speech, mono at 22,050 Hz.

    Most of it is one speaker, `ljspeech`; `john` and `cori` are rare, so there is an imbalance
    to fix. With `held_out=True`, return instead 50 further sentences by `ljspeech`, for testing
    a voice. Two columns come beside the usual ones:

    - `phonemes`: eSpeak NG's British IPA, one character a symbol, separated by spaces, with `|`
      between words. The `symbols` tokenizer reads it.
    - `durations`: each symbol's length in frames of 256 samples. They sum to the clip's frames
      under the `hifigan` preset.

    >>> corpus = demo_corpus()
    >>> clip = corpus[1]
    >>> clip["speaker"], clip["text"]
    ('ljspeech', 'Please shut the garden gate.')
    >>> clip["phonemes"][:15]
    'p l ˈ i ː z | ʃ'
    >>> len(demo_corpus(held_out=True))
    50
    """
    manifest = _FOLDER / ("held_out.jsonl" if held_out else "corpus.jsonl")
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns["audio"] = [str(_FOLDER / path) for path in columns["audio"]]
    return Corpus(columns)
