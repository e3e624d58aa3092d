"""Joining corpora that were made apart, and whose ids may therefore clash."""

import operator
import warnings
from collections.abc import Mapping
from functools import reduce

from ttskit.corpus.table import Self, Utterances
from ttskit.corpus.voices import NUMBERED


def concat(corpora: Mapping[str, Self]) -> Self:
    """Join corpora. Each id gets its corpus's name as a prefix, and `source` holds that name.

    A column that only some have is empty in the others, and an earlier `source` is kept as
    `inner_source`. Speakers keep their names, with a warning if two corpora share one. But
    the numbered speakers that separate calls to `segment` found get numbers of their own.

    >>> from ttskit.corpus import Corpus
    >>> ann, bo = (Corpus({"id": ["1"], "text": ["Hi."], "speaker": s}) for s in ("ann", "bo"))
    >>> both = concat({"studio": ann, "home": bo})
    >>> both["id"].tolist(), both["source"].tolist()
    (['studio_1', 'home_1'], ['studio', 'home'])
    """
    named = corpora if isinstance(corpora, Mapping) else {}
    if not named or not all(isinstance(corpus, Utterances) for corpus in named.values()):
        raise TypeError(
            'concat takes corpora by name, as in {"lj": a, "de": b}. Use a + b to keep the ids, '
            "and open_store([...]) to join stores."
        )
    _warn_of_shared_speakers(named)
    parts = []
    for name, corpus in named.items():
        earlier, column = {}, "source"
        while column in corpus.columns:
            earlier[f"inner_{column}"] = corpus.to_arrow()[column]
            column = f"inner_{column}"
        ids = [f"{name}_{id}" for id in corpus["id"]]
        parts.append(corpus.with_columns(id=ids, source=str(name), **earlier))
    return reduce(operator.add, parts)


def _warn_of_shared_speakers(corpora: Mapping[str, Utterances]) -> None:
    first: dict[str, str] = {}
    found = any("voice_id" in corpus.columns for corpus in corpora.values())
    for name, corpus in corpora.items():
        for speaker in dict.fromkeys(corpus["speaker"]):
            if found and NUMBERED.fullmatch(speaker):  # `+` keeps those apart
                continue
            if first.setdefault(speaker, name) != name:
                what = f"the speaker {speaker!r}" if speaker else "rows with no speaker"
                warnings.warn(
                    f"{first[speaker]!r} and {name!r} both have {what}, which will count as one "
                    "voice. If they differ, name them first: corpus.with_columns(speaker=...).",
                    stacklevel=3,
                )
                return
