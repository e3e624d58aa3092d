"""Choose at which of a recording's pauses to cut it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ttskit.audio.pauses import Run, Sounds

MAX_PAUSE = 2.0  # seconds of silence that a clip may hold
NOT_IN_SCRIPT = "not in script", "no words of the script fit this sound."
_CLOSERS = r"[\s\"'”“’‘»«›‹)\]」』）_*]*$"
_SENTENCE_END = re.compile(rf"([.!?…。！？؟।॥።۔։]|\n\s*\n){_CLOSERS}")
_PHRASE_END = re.compile(rf"([,;:—–，、；：،؛)\n]|--){_CLOSERS}")


@dataclass
class Piece(Run):
    """Consecutive sounds, with what is known of their words."""

    text: str = ""  # with the space that follows it, if any
    words: range = range(0)  # their places in the script
    speaker: str = ""
    turn: bool = False  # another person starts here, so it never joins the piece before
    gain: float = 0.0  # the reward for a cut before it; negative if a cut there is unwanted
    heard: str | None = None
    transcribed: bool = False  # the recogniser wrote the text, or a part of it
    fault: tuple[str, str] | None = None  # the kind and the message, if it is left out


def group(sounds: Sounds, pieces: Sequence[Piece], shortest: float, longest: float) -> list[Piece]:
    """Join neighbouring pieces into clips of `shortest` to `longest` seconds.

    Dynamic programming keeps the most audio, and then takes the greatest gain. What fits in no
    clip is returned with a fault. A clip holds one voice.
    """
    for piece in pieces:
        voices = sounds.voices[piece.first : piece.stop]
        if not piece.fault and (voices[0] < 0 or voices.min() < voices.max()):
            piece.fault = "two speakers", "a second voice is heard in it."
        piece.turn |= voices[0] != sounds.voices[piece.first - 1]
    best, back = [0.0], []  # for the first k pieces: the score, and where their last clip begins
    for k, piece in enumerate(pieces):
        end = sounds.ends[piece.stop - 1]
        options = [(best[k] - 1000 * (end - sounds.starts[piece.first]), -1)]  # leave it out
        for j in range(k, -1, -1):
            seconds = end - sounds.starts[pieces[j].first]
            if pieces[j].fault or seconds > longest:
                break
            if seconds >= shortest:
                # The square, a small term, makes the more even of two equal cuts win.
                options.append((best[j] + pieces[j].gain - 0.2 * (seconds / longest) ** 2, j))
            if pieces[j].turn or sounds.pause_before(pieces[j].first) > MAX_PAUSE:
                break
        score, begin = max(options)
        best.append(score)
        back.append(begin)

    clips, stop = [], len(pieces)
    while stop:
        kept = back[stop - 1] >= 0
        begin = back[stop - 1] if kept else stop - 1
        clip = join(pieces[begin:stop])
        if not kept and not clip.fault:
            if sounds.ends[clip.stop - 1] - sounds.starts[clip.first] > longest:
                clip.fault = "no pause", f"nowhere to cut within max_seconds={longest:g}."
            else:
                clip.fault = "too short", f"under min_seconds={shortest:g}, with nothing to join."
        clips.append(clip)
        stop = begin
    return clips[::-1]


def join(pieces: Sequence[Piece]) -> Piece:
    """Return neighbouring pieces as one."""
    heard = [piece.heard for piece in pieces if piece.heard is not None]
    words = [piece.words for piece in pieces if piece.words] or [range(0)]
    return replace(
        pieces[0],
        stop=pieces[-1].stop,
        text="".join(piece.text for piece in pieces),
        words=range(words[0].start, words[-1].stop),
        heard=" ".join(heard) if heard else None,
        transcribed=any(piece.transcribed for piece in pieces),
        fault=next((piece.fault for piece in pieces if piece.fault), None),
    )


def cut_in_pauses(sounds: Sounds, shortest: float, longest: float, pause: float) -> list[Piece]:
    """Cut at pauses over `pause` seconds, and at shorter ones only to keep within `longest`."""
    pieces = [
        Piece(i, i + 1, gain=weigh_pause(sounds.pause_before(i), pause))
        for i in range(len(sounds.onsets))
    ]
    return group(sounds, pieces, shortest, longest)


def break_after(text: str) -> int:
    """Return 2 if a text ends a sentence or a paragraph, 1 for a phrase or a line, else 0.

    >>> [break_after(text) for text in ("“No!” ", "No, ", "No ")]
    [2, 1, 0]
    """
    return 2 if _SENTENCE_END.search(text[-12:]) else 1 if _PHRASE_END.search(text[-12:]) else 0


def gain_after(text: str, pause: float) -> float:
    """Return the reward for cutting after `text`, in a pause of `pause` seconds."""
    return (-2.0, -0.5, 2.0)[break_after(text)] + weigh_pause(pause, 0.5)


def weigh_pause(seconds: float, usual: float) -> float:
    """Return the log of a pause's length against a usual one. It is 0 s where voices change."""
    return np.log(min(max(seconds, 0.05), MAX_PAUSE) / usual)
