"""Text as symbols: tokenizers, English, eSpeak NG, language tags and comparing spellings."""

from ttskit.text.tokenizers import Tokenizer, tokenizer

__all__ = ["Tokenizer", "tokenizer"]
