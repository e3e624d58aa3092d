"""What is computed from a clip: mels, tokens, durations, prosody and codes."""
