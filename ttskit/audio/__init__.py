"""Samples: decoding audio wherever it lies, in a file, a tar or a Parquet file."""

from ttskit.audio.decoding import (
    EXTENSIONS,
    Clip,
    decode,
    decode_segments,
    frame_power,
    load,
    read_header,
    resample,
    stream,
)
from ttskit.audio.sources import AudioError, source_file

measure = read_header

__all__ = [
    "EXTENSIONS",
    "AudioError",
    "Clip",
    "decode",
    "decode_segments",
    "frame_power",
    "load",
    "read_header",
    "resample",
    "source_file",
    "stream",
]
