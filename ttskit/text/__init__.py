"""Text as symbols: tokenizers, English, eSpeak NG, language tags and comparing spellings."""

from ttskit.text.tokenizers import Tokenizer, tokenizer

__all__ = ["Tokenizer", "tokenizer"]

extend, inherit, look_up = Tokenizer.extend, Tokenizer.inherit, Tokenizer.look_up
split_text, to_recipe = Tokenizer.split, Tokenizer.to_recipe
