"""Samples: decoding audio wherever it lies, in a file, a tar or a Parquet file."""

from ttskit.audio.decoding import Clip, decode, decode_segments, load, read_header, resample, stream
from ttskit.audio.sources import EXTENSIONS, AudioError, source_file

__all__ = ["EXTENSIONS", "AudioError", "Clip", "decode", "decode_segments", "load", "read_header"]
__all__ += ["resample", "source_file", "stream"]
