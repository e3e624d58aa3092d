"""Where features are kept: `prepare`, the shards, their index and the recipe."""

from ttskit.store.preparing import prepare

__all__ = ["prepare"]
