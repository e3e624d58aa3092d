"""What was recorded: the table of utterances, its audio, and the layouts that it comes in."""

from ttskit.corpus.formats import read_corpus
from ttskit.corpus.table import Corpus, Skipped

__all__ = ["Corpus", "Skipped", "read_corpus"]
