"""Earlier import paths, which released programs and pickles still name."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Old path: where it is now. "text." stands for every module of the package `text`.
MOVED = {
    "audio": "corpus.audio",
    "formats": "corpus",
    "formats.": "corpus.formats.",
    "codecs": "features.codecs",
    "durations": "features.durations",
    "durations.": "features.durations.",
    "inversion": "features.inversion",
    "mel": "features.mel",
    "prosody": "features.prosody",
    "text": "features.text",
    "text.": "features.text.",
    "auditing": "quality",
    "auditing.": "quality.",
    "display.review": "quality.review",
    "display.reprs": "summaries",
    "buffers": "store.buffers",
    "datasets.mapped": "store.mapped",
    "datasets.recipe": "store.recipe",
    "datasets.shards": "store.shards",
    "datasets.store": "store.store",
    "datasets.writing": "store.writing",
    "preparing": "store",
    "preparing.": "store.",
    "balancers": "batching.balancers",
    "codebooks": "batching.codebooks",
    "collators": "batching.collators",
    "loader": "batching.loader",
    "planning": "batching.planning",
    "prefetcher": "batching.prefetcher",
    "samplers": "batching.samplers",
    "transforms": "batching.transforms",
}
# Names that left a module which is still there.
_RENAMED = {
    "datasets.lm.TextStream": "batching.stream:TextStream",
    "datasets.lm._Sentences": "datasets.lm:Sentences",
}


class _Finder:
    """Makes an old path import the very module that it moved to, not a second copy."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return spec_from_loader(name, self) if _find_new_path(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_find_new_path(module.__name__))


def _find_new_path(name: str) -> str:
    if not name.startswith("ttskit."):
        return ""
    old = name.removeprefix("ttskit.")
    package, dot, module = old.partition(".")
    new = MOVED.get(old) or (dot and package + dot in MOVED and MOVED[package + dot] + module)
    return f"ttskit.{new}" if new else ""


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for old, new in _RENAMED.items():
        module, name = f"ttskit.{old}".rsplit(".", 1)
        setattr(import_module(module), name, resolve_name(f"ttskit.{new}"))
