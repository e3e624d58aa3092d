"""An export's README.md: a data card with what is known, and how to run its trainer."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from string import Template

import numpy as np

from ttskit.corpus.formats.trainers import TRAINERS
from ttskit.corpus.splitting import TRAIN
from ttskit.corpus.table import Utterances
from ttskit.errors import DataError
from ttskit.summaries import counted, format_seconds, literal
from ttskit.text.languages import Language, parse_language

FILE = "README.md"
_SHOWN = 30  # rows of a table
_TO_FILL = """## Licence and consent

ttskit cannot know these. Fill them in before you share the data.

- **Source of the recordings:** _to fill in_
- **Licence of the recordings and the texts:** _to fill in_
- **The speakers' consent to training and publishing:** _to fill in_"""


def make_card(
    corpus: Utterances, seconds: np.ndarray, folder: Path, format: str, rate: int, how: str
) -> str:
    """Return the card of exported rows. `how` says what was done to the audio."""
    models = corpus._optional("transcribed_by")
    origins = [
        f"written by the recogniser {model}" if model else "given with the audio" if text else ""
        for model, text in zip(models, corpus["text"])
    ]
    lost = corpus.skipped
    parts = [
        _front_matter(folder, _count_languages(corpus)) if format == "parquet" else "",
        f"# {_plain(folder.name)}",
        f"{counted(len(corpus), 'clip')} of speech, {format_seconds(seconds.sum())} in all, from "
        f"{seconds.min():.1f} to {seconds.max():.1f} s long. "
        f"The audio is mono 16-bit WAV at {rate:,} Hz{how}.",
        _table("Speaker", corpus["speaker"], seconds),
        _table("Language", corpus["language"], seconds),
        _table("Split", corpus._optional("split"), seconds),
        _table("Text", origins, seconds),
        "## Left out\n\nClips, and stretches of longer recordings, by the reason." * bool(lost),
        _table("Reason", (x.kind for x in lost), [(x.end or 0) - (x.start or 0) for x in lost]),
        _TO_FILL,
        _commands(corpus, folder, format, rate) if format in TRAINERS else "",
    ]
    return "\n\n".join(filter(None, parts)).rstrip() + "\n"


def _plain(value: object) -> str:
    return re.sub(r"([\\|*`\[\]])", r"\\\1", literal(" ".join(str(value).split())))


def _table(title: str, labels: Iterable[object], seconds: Iterable[float]) -> str:
    """Return the count and the minutes of each label, or nothing if no row has one."""
    groups = defaultdict(list)
    for label, length in zip(labels, seconds):
        groups[label or ""].append(length)
    if not any(groups):
        return ""
    rows = sorted(groups.items(), key=lambda group: -sum(group[1]))
    if rest := rows[_SHOWN:]:
        rows[_SHOWN:] = [(f"{len(rest):,} more", [x for _, lengths in rest for x in lengths])]
    lines = [f"| {_plain(x or '(none)')} | {len(y):,} | {sum(y) / 60:,.1f} |" for x, y in rows]
    return "\n".join([f"| {title} | Clips | Minutes |", "|---|---:|---:|", *lines])


def _count_languages(corpus: Utterances) -> list[Language]:
    """Return the languages that the rows name, the commonest first."""
    found = []
    for tag, _ in Counter(corpus["language"]).most_common():
        with suppress(DataError):  # the table still shows a tag that is no language
            found.append(parse_language(tag))
    return [language for language in found if language.code]


def _front_matter(folder: Path, languages: list[Language]) -> str:
    """Return what the Hugging Face Hub reads, as YAML with JSON values."""
    held = {path.name.partition("-")[0] for path in folder.glob("*/*.parquet")}
    splits = [name for name in ("train", "validation", "test") if name in held]
    files = [{"split": name, "path": f"data/{name}-*"} for name in splits]
    values = {
        "pretty_name": folder.name,
        "language": list(dict.fromkeys(language.code for language in languages)),
        "task_categories": ["text-to-speech"],
        "configs": [{"config_name": "default", "data_files": files}],
    }
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    return "\n".join(["---", "# license: fill in, such as cc-by-4.0", *lines, "---"])


def _commands(corpus: Utterances, folder: Path, format: str, rate: int) -> str:
    languages = _count_languages(corpus)
    code, region = languages[0] if languages else ("LANGUAGE", "")
    # eSpeak's voices as Piper names them, where that is not the language's code.
    accents = {
        "en": "en" if region == "GB" else "en-us",
        "es": "es" if region in ("", "ES") else "es-419",
        "pt": "pt-br" if region == "BR" else "pt",
        "zh": "cmn",
    }
    trained = corpus[corpus._assign(0) == TRAIN]
    template = Template(
        (Path(__file__).parent / f"formats/commands/{format}.md").read_text("utf-8")
    )
    text = template.substitute(
        name=re.sub(r"\W", "_", folder.name, flags=re.ASCII),
        espeak=accents.get(code, code),
        xtts="zh-cn" if code == "zh" else code,
        rate=rate,
        speakers=len(set(trained["speaker"])),
        batch=min(len(trained) // 4 + 1, 16),
        sentence=shlex.quote(trained["text"][0]),
    )
    if "LANGUAGE" in text:
        text = f"The corpus names no language: replace LANGUAGE with a code such as `de`.\n\n{text}"
    elif len({language.code for language in languages}) > 1 and format in ("piper", "xtts"):
        text = f"This trainer takes one language, so it reads every text as `{code}`.\n\n{text}"
    return f"## Training {TRAINERS[format].name}\n\n{text}"
