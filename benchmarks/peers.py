"""Imports of the peers that need help to load."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec


def import_speechbrain():
    """Return SpeechBrain. Its data loading never calls torchaudio, so an empty module will do."""
    missing = "torchaudio" not in sys.modules and find_spec("torchaudio") is None
    if missing:
        stand_in = module_from_spec(ModuleSpec("torchaudio", None))
        stand_in.__version__ = "2.9.0"
        stand_in.list_audio_backends = lambda: ["soundfile"]
        sys.modules["torchaudio"] = stand_in
    try:
        for part in ("batch", "dataloader", "dataset", "sampler"):
            import_module(f"speechbrain.dataio.{part}")
        return import_module("speechbrain")
    finally:
        if missing:  # Lhotse and `datasets` would take the stand-in for the real thing
            del sys.modules["torchaudio"]
