"""A folder of recorded sentences: each take is trimmed, audited, and saved whole or not at all."""

import hashlib
import io
import json
from contextvars import copy_context
from typing import Any

import numpy as np

from ttskit.audio import levels
from ttskit.corpus import Corpus, read_corpus
from ttskit.errors import DataError
from ttskit.files import StrPath, draft_of, local_path, lock_beside, read_json_records, write_atomic
from ttskit.parallel import bar_file
from ttskit.quality.auditing import audit
from ttskit.text.languages import parse_language

_MARGIN = 0.25  # seconds kept around the speech, which hold its softest sounds
_EDGE = 0.05  # seconds: speech this near an end was probably cut there
_LEVEL_DB = 6  # a take may differ this much from the earlier ones
_FIXES = {  # the audit's findings that a speaker can act on
    "clipping": "Turn the gain down, or move back.",
    "noisy": "Move closer, or make the room quieter.",
    "reverberation": "Move closer, or to a room with soft furnishings.",
    "upsampled": "A Bluetooth headset does that: use a wired microphone.",
    "low rate": "Use a better microphone.",
}
_TOLD_ONCE = ("reverberation", "upsampled", "low rate")  # keeping one such take accepts the rest


def name_take(text: str) -> str:
    """Return a sentence's id. It follows from the text, so a changed list keeps its takes."""
    return f"take_{hashlib.sha256(text.encode()).hexdigest()[:12]}"


class Takes:
    """One speaker's takes, in `wavs/ID.wav` and `metadata.jsonl`."""

    def __init__(self, folder: StrPath, speaker: str | None, language: str | None) -> None:
        self.folder = local_path(folder)
        self._manifest = self.folder / "metadata.jsonl"
        parse_language(language or "")
        if others := set(self.folder.glob("metadata.*")) - {self._manifest}:
            raise DataError(f"{min(others)} is another corpus. Record into a new folder.")
        self.labels, first = {}, next(iter(self._read().values()), {})
        for name, given in ("speaker", speaker), ("language", language):
            self.labels[name] = first.get(name) or given or ""
            if given and given != self.labels[name]:
                cause = f"{self.folder} holds takes whose {name} is {first[name]!r}, not {given!r}"
                raise DataError(f"{cause}. Pass that {name}, or record into a new folder.")

    def _read(self) -> dict[str, dict[str, Any]]:
        rows = {}
        for line, row in read_json_records(self._manifest) if self._manifest.exists() else ():
            if row.get("audio") != f"wavs/{row.get('id')}.wav":
                cause = 'a take needs an "id", and "wavs/ID.wav" as its "audio"'
                raise DataError(f"{self._manifest}, line {line}: {cause}. Use a new folder.")
            rows[row["id"]] = row
        return rows

    def saved(self) -> dict[str, dict[str, Any]]:
        """Return the rows by id, oldest first, but for those whose audio was deleted."""
        return {
            id: row for id, row in self._read().items() if (self.folder / row["audio"]).exists()
        }

    def corpus(self) -> Corpus:
        if not (saved := self.saved()):
            return Corpus({"audio": [], "text": []})
        corpus = read_corpus(self._manifest)
        return corpus[np.isin(corpus["id"], list(saved))]

    def save(self, text: str, wave: np.ndarray, rate: int) -> list[str]:
        """Save a sentence's take and return its warnings. One with no speech is a `DataError`."""
        import soundfile

        power, hop = levels.frame_power(wave, rate)
        if not len(loud := levels.speech_frames(power)):
            raise DataError("The take is silent. Check that the microphone is not muted.")
        margin, id = round(_MARGIN * rate), name_take(text)
        wave = wave[max(loud[0] * hop - margin, 0) : (loud[-1] + 1) * hop + margin]
        row = {"id": id, "audio": f"wavs/{id}.wav", "text": text}
        (self.folder / "wavs").mkdir(parents=True, exist_ok=True)
        with lock_beside(self._manifest):
            rows, sound = self._read(), io.BytesIO()
            earlier = [r for r in rows.values() if r["id"] != id and r.get("level_db")]
            soundfile.write(sound, wave, rate, "PCM_24", format="WAV")
            with draft_of(self.folder / row["audio"]) as draft:
                write_atomic(draft, sound.getvalue())
                level, notes = self._judge(Corpus({"audio": [draft], "text": ["a"]}), earlier)
            rows[id] = rows.get(id, {}) | row | {"level_db": level, "warnings": " ".join(notes)}
            lines = (json.dumps(r | self.labels, ensure_ascii=False) + "\n" for r in rows.values())
            write_atomic(self._manifest, "".join(lines).encode())
        return notes

    def _judge(self, take: Corpus, earlier: list[dict[str, Any]]) -> tuple[float, list[str]]:
        """Return a take's level in dBFS, and what is wrong with it."""
        quiet = copy_context()
        quiet.run(bar_file.set, io.StringIO())  # or each take's progress bar fills Jupyter's log
        report = quiet.run(audit, take)
        found = {finding.kind: finding.message for finding in report.findings}
        if report.errors or "no speech" in found:
            raise DataError("No speech was heard. Check the microphone, and watch the meter.")
        kept = " ".join(row.get("warnings", "") for row in earlier).lower()
        notes = [
            f"{kind.capitalize()}: {found[kind].rpartition('. ')[0]}. {fix}"
            for kind, fix in _FIXES.items()
            if kind in found and not (kind in _TOLD_ONCE and f"{kind}:" in kept)
        ]
        level, lead, tail = (float(report.measures[name][0]) for name in ("level", "lead", "tail"))
        if lead < _EDGE and "noisy" not in found:  # noise would fill the ends too
            notes.append("The first word may be cut off. Wait for “Speak now”.")
        if tail < _EDGE and "noisy" not in found:
            notes.append("The last word may be cut off. Pause before you stop.")
        if (
            earlier
            and abs(change := level - np.median([r["level_db"] for r in earlier])) > _LEVEL_DB
        ):
            how = f"{abs(change):.0f} dB {'louder' if change > 0 else 'quieter'}"
            notes.append(f"It is {how} than the earlier takes. Keep the same distance and gain.")
        return round(level, 1), notes
