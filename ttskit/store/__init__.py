"""Where features are kept: `prepare`, the shards, their index and the recipe."""
