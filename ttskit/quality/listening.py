"""A blind test between two voices, and the file of its answers. Nothing here needs a notebook."""

import hashlib
import json
import math
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ttskit.audio.levels import set_level
from ttskit.corpus import Corpus
from ttskit.errors import DataError
from ttskit.files import UTF8, StrPath, local_path, lock_beside, parse_json, read_text, write_atomic
from ttskit.quality.evaluation import check_corpus, pair_rows

_HEADER = {"format": "ttskit listening test", "version": 1}
_LEVEL_DB = -23  # both clips' speech is set to this, since listeners tend to prefer the louder


class Trial(NamedTuple):
    """One sentence in both voices, ready to play."""

    id: str
    text: str
    order: list[str]  # the names of the voices behind A and B
    sounds: list[tuple[np.ndarray, int]]  # their waves and rates, equally loud
    digest: str  # of both names and their samples


def sign_test(wins: int, losses: int) -> float:
    """Return the exact two-sided p-value: how often a fair coin splits at least this unevenly.

    >>> sign_test(9, 1)  # twice (1 + 10) of 1,024 outcomes
    0.021484375
    """
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(2 * tail / 2 ** (wins + losses), 1.0)


class Listening:
    """The trials still `waiting`, in random order, and the `answers` given so far, by id."""

    def __init__(self, voices: Mapping[str, Corpus], file: StrPath) -> None:
        named = isinstance(voices, Mapping) and all(isinstance(name, str) for name in voices)
        if not named or len(voices) != 2:
            raise ValueError('Give two corpora by name, such as {"old": old, "new": new}.')
        for name, corpus in voices.items():
            check_corpus(repr(name), corpus)
        first, second = voices.values()
        self.voices = dict(zip(voices, (first, second[pair_rows(first, second)])))
        self.path, self._first = local_path(file).resolve(), first
        self._random = random.Random()  # unseeded, so that nobody can know the sides
        saved = {answer["digest"]: answer["choice"] for answer in self._read()}
        self.answers: dict[str, str | None] = {}
        self.waiting = []
        for row in range(len(first)):  # this also finds bad audio before anyone has listened
            trial = self.trial(row)
            if trial.digest in saved and saved[trial.digest] in (None, *voices):
                self.answers[trial.id] = saved[trial.digest]
            else:
                self.waiting.append(row)
        self.others = len(saved) - len(self.answers)  # kept in the file, but not counted
        self._random.shuffle(self.waiting)

    def trial(self, row: int) -> Trial:
        """Return a row's two clips, randomly assigned to sides A and B."""
        clips = {name: self.voices[name].load_audio(row) for name in sorted(self.voices)}
        id, text = self._first[row]["id"], self._first[row]["text"]
        digest = hashlib.sha256(id.encode())
        for name, (wave, rate) in clips.items():
            digest.update(json.dumps([name, rate]).encode() + wave.astype("<f4").tobytes())
        order = self._random.sample(list(clips), 2)
        waves = [set_level(wave, rate, _LEVEL_DB) for wave, rate in (clips[n] for n in order)]
        peak = max(np.abs(wave).max(initial=1) for wave in waves)
        sounds = [(wave / peak, clips[name][1]) for wave, name in zip(waves, order)]
        return Trial(id, text, order, sounds, digest.hexdigest()[:16])

    def answer(self, trial: Trial, choice: str | None) -> None:
        """Save the name of the better voice, or None for a tie, in place of any earlier answer."""
        answer = {"id": trial.id, "order": trial.order, "choice": choice, "digest": trial.digest}
        # Reading again under the lock keeps what another notebook has saved meanwhile.
        with lock_beside(self.path):
            answers = [old for old in self._read() if old["digest"] != trial.digest] + [answer]
            text = json.dumps({**_HEADER, "answers": answers}, ensure_ascii=False, indent=1)
            write_atomic(self.path, f"{text}\n".encode())
        self.answers[trial.id] = choice

    def result(self) -> dict[str, Any] | None:
        """Return `wins` by name, `ties` and `p`, or None until every sentence has an answer."""
        if len(self.answers) < len(self._first):
            return None
        choices = list(self.answers.values())
        wins = {name: choices.count(name) for name in self.voices}
        return {"wins": wins, "ties": choices.count(None), "p": sign_test(*wins.values())}

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        saved = parse_json(read_text(self.path, encoding=UTF8), self.path)
        ours = isinstance(saved, dict) and saved.get("format") == _HEADER["format"]
        if ours and saved.get("version") != _HEADER["version"]:
            raise DataError(
                f"{self.path} has version {saved.get('version')!r} of the listening test's format, "
                f"and this ttskit reads version {_HEADER['version']}. Upgrade ttskit."
            )
        if not ours or not isinstance(saved.get("answers"), list):
            raise DataError(
                f"{self.path} is not a listening test, which holds {json.dumps(_HEADER)} and "
                '"answers". Correct it, or give the test another file.'
            )
        for number, answer in enumerate(saved["answers"], 1):
            match answer:
                case {"digest": str(), "order": [a, b], "choice": choice} if choice in (a, b, None):
                    continue
            raise DataError(
                f'{self.path}, answer {number}: it needs a "digest", two names in "order", and one '
                'of them or null as its "choice". Correct it, or remove it.'
            )
        return saved["answers"]
