"""Keep the `speaker_1` of one call to `segment` or `find_speakers` apart from that of another."""

import itertools
import re

from ttskit.corpus.selection import Selectable

NUMBERED = re.compile(r"speaker_\d+")


def find_renames(first: Selectable, second: Selectable) -> dict[str, str]:
    """Return new names for the numbered speakers of `second`, for it to be joined to `first`.

    The `voice_id` column says who is who. A voice that `first` has takes its name there. Another,
    whose name is taken, gets a free number.
    """
    ours, theirs = _list_voices(first), _list_voices(second)
    numbered = (f"speaker_{number}" for number in itertools.count(1))
    free = (name for name in numbered if name not in ours and name not in theirs)
    renames = {}
    for name in sorted(theirs, key=lambda name: (len(name), name)):
        same = [other for other in ours if ours[other] & theirs[name]]
        if same and name not in same:
            renames[name] = same[0]
        elif not same and name in ours and (ours[name] or theirs[name]):
            renames[name] = next(free)
    return renames


def _list_voices(rows: Selectable) -> dict[str, set[str]]:
    """Return the voice ids under each numbered name: none, if the user gave that name."""
    voices: dict[str, set[str]] = {}
    for name, voice in dict.fromkeys(zip(rows["speaker"], rows._optional("voice_id"))):
        if NUMBERED.fullmatch(name):
            voices.setdefault(name, set()).update([voice] if voice else [])
    return voices
