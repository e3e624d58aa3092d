"""How a text and a codec's codes become one sequence of ids, apart from any store."""

import json
import operator
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from ttskit.errors import DataError, require
from ttskit.fields import PAD_VALUES, plain
from ttskit.files import UTF8, StrPath, local_path, parse_json, read_text, write_atomic
from ttskit.items import check_tables
from ttskit.text import tokenizers
from ttskit.text.pretrained import Pretrained

Marker = int | Sequence[int] | str | None
Flat = tuple[np.ndarray, list[int]]  # some clips' int64 values end to end, and each one's steps
_FILE, _HEADER = "speech_format.json", {"format": "ttskit speech format", "version": 1}
SETTINGS = ("codebooks", "codebook_size", "text_size", "offset", "bos", "sep", "eos")


class SpeechFormat:
    """The ids of a speech language model. A clip is `bos`, text, `sep`, codes and `eos`.

    `tokenizer` is anything that `tk.tokenizer` takes. Code c of codebook k has the id
    `offset + k * codebook_size + c`. By default the vocabulary is the text's `text_size` ids, then
    the codes, then one new id each for `bos`, `sep` and `eos`. Each of these three may be an id,
    several ids, or a string for a pretrained tokenizer, such as a part of its chat template.
    `code_token`, such as "<|s_{}|>", finds audio tokens that the tokenizer already has.

    >>> ids = SpeechFormat("bytes", codebooks=2, codebook_size=4, sep=[1, 2])
    >>> ids.encode("Hi").tolist(), ids.eos, ids.vocab_size
    ([265, 73, 106, 1, 2], 266, 267)
    >>> ids.decode([265, 73, 106, 1, 2, 257, 264, 266]).tolist()
    [[0, 3]]
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        codebooks: int,
        codebook_size: int | None = None,
        text_size: int | None = None,
        offset: int | None = None,
        bos: Marker = None,
        sep: Marker = None,
        eos: Marker = None,
        code_token: str | None = None,
    ) -> None:
        self.tokenizer = None if tokenizer is None else tokenizers.tokenizer(tokenizer)
        symbols = self.tokenizer.symbols if self.tokenizer else []
        if code_token:
            offset, codebook_size = _find_codes(symbols, code_token, codebooks, codebook_size)
        if not (codebooks and codebook_size and (text_size := text_size or len(symbols))):
            raise ValueError("Give codebooks, codebook_size, and a tokenizer or text_size.")
        self.codebooks, self.codebook_size = map(operator.index, (codebooks, codebook_size))
        self.text_size = operator.index(text_size)
        self.offset = self.text_size if offset is None else operator.index(offset)
        codes = range(self.offset, self.offset + self.codebooks * self.codebook_size)
        self._shifts = np.array(codes[:: self.codebook_size])

        given = [self._read_marker(marker) for marker in (bos, sep, eos)]
        taken = [id for ids in given for id in ids or ()]
        fresh = count(max(self.text_size, codes.stop, max(taken, default=0) + 1))
        markers = [[next(fresh)] if ids is None else ids for ids in given]
        self.bos, self.sep, self.eos = (ids[0] if len(ids) == 1 else ids for ids in markers)
        self._bos, self._sep, self._eos = (np.array(ids, np.int64) for ids in markers)
        self.vocab_size = next(fresh)
        misplaced = self.offset < 0 or any(id < 0 or id in codes for id in taken)
        if misplaced or not all(markers[1:]) or len(self._after_sep(self._eos)) < len(self._eos):
            raise ValueError(
                f"bos, sep and eos are {markers}, and the codes take the ids {codes.start} to "
                f"{codes.stop - 1}. Use ids from 0 up, outside the codes; sep and eos must differ, "
                "and neither may be empty."
            )

    def _read_marker(self, marker: Marker) -> list[int] | None:
        if isinstance(marker, str):
            return self._tokenize(marker, spoken=False) if marker else []
        return None if marker is None else list(map(operator.index, np.ravel(marker)))

    def _tokenize(self, text: str, language: str = "", spoken: bool = True) -> list[int]:
        if not self.tokenizer or self.tokenizer._g2p is tokenizers._missing_g2p:
            raise ValueError(
                f"There is no tokenizer for {text[:40]!r}: a store's files cannot hold another "
                "library's, or a g2p function. Give it to tk.SpeechFormat, or pass ids."
            )
        if not spoken and self.tokenizer._g2p:  # which may be white space alone
            return self.tokenizer.look_up(list(self.tokenizer._g2p(text)))
        return self.tokenizer.encode(text, language)

    def encode(
        self, text: Any, *, prompt: Mapping[str, Any] | None = None, language: str = ""
    ) -> np.ndarray:
        """Return the int64 ids (N,) to pass to `generate`, for `text`: a string, or its token ids.

        `prompt` has the `codes` (T, K) of a clip, and its `tokens` or `text`, as a store's item
        does. The model will imitate that voice. `language` is for the `phonemes` tokenizer.
        """
        texts, codes = [text], [np.zeros((0, self.codebooks), np.int64)]
        if prompt is not None:
            if "codes" not in prompt or not {"tokens", "text"} & prompt.keys():
                raise ValueError("prompt= takes an item of the store, or its codes and its text.")
            if self.tokenizer:
                check_tables(prompt, {("tokens", "text.symbols"): tuple(self.tokenizer.symbols)})
            texts.insert(0, prompt["tokens" if "tokens" in prompt else "text"])
            codes.insert(0, plain(prompt["codes"]))
        texts = [plain(self._tokenize(x, language) if isinstance(x, str) else x) for x in texts]
        names = ["prompt", "text"][-len(texts) :]
        return self.join(flatten(texts), flatten(codes), names)[: -len(self._eos)]

    def join(self, texts: Flat, codes: Flat, names: Sequence[Any]) -> np.ndarray:
        """Return the ids of some clips, end to end. `names` are for error messages."""
        if len(codes[0]) != self.codebooks * sum(codes[1]):
            raise DataError(
                f"Not all of {list(names)} have {self.codebooks} codebooks, as the format does. "
                "Encode every clip alike."
            )
        ids, stop = texts[0].view(np.uint64), self.offset + self.codebooks * self.codebook_size
        if ids.max(initial=0) >= min(self.text_size, self.offset):  # unsigned, so negatives too
            bad = (ids >= self.text_size) | ((ids >= self.offset) & (ids < stop))
            fix = f"It must be under text_size={self.text_size}, and outside the codes: set offset"
            _refuse(bad, texts, 1, names, "text id", fix)
        bad = codes[0].view(np.uint64) >= self.codebook_size
        fix = f"Raise codebook_size={self.codebook_size}, or correct the codes"
        _refuse(bad, codes, self.codebooks, names, "code", fix)
        # Memoryviews are far quicker than arrays to slice and join.
        text = texts[0].data
        speech = (codes[0].reshape(-1, self.codebooks) + self._shifts).ravel().data
        bos, sep, eos = (marker.tobytes() for marker in (self._bos, self._sep, self._eos))
        parts: list[Any] = []
        for tokens, frames in zip(texts[1], codes[1]):
            parts += [bos, text[:tokens], sep, speech[: frames * self.codebooks], eos]
            text, speech = text[tokens:], speech[frames * self.codebooks :]
        return np.frombuffer(bytearray().join(parts), np.int64)

    def _after_sep(self, ids: np.ndarray) -> np.ndarray:
        """Return what follows the last `sep`, or everything if there is none."""
        for end in np.flatnonzero(ids == self._sep[-1])[::-1] + 1:
            if np.array_equal(ids[:end][-len(self._sep) :], self._sep):
                return ids[end:]
        return ids

    def decode(self, ids: Any) -> np.ndarray:
        """Return the int64 codes (T, K) in generated ids (N,), from the last `sep` to `eos`.

        Either may be missing. If the ids stop in the middle of a frame, that frame is dropped.
        """
        ids = np.asarray(plain(ids), np.int64)
        if ids.ndim != 1:
            raise DataError(f"The ids have shape {ids.shape}. Decode one sequence at a time.")
        ids = self._after_sep(ids[ids != PAD_VALUES["targets"]])
        ids = ids[: np.flatnonzero(ids == self._eos[0]).min(initial=len(ids))]
        codes = ids[: len(ids) - len(ids) % self.codebooks].reshape(-1, self.codebooks)
        codes = codes - self._shifts
        for frame, k in np.argwhere((codes < 0) | (codes >= self.codebook_size))[:1]:
            raise DataError(
                f"Frame {frame} has id {codes[frame, k] + self._shifts[k]} for codebook {k}, whose "
                f"{self.codebook_size} ids start at {self._shifts[k]}. Train for longer, or give "
                "generate prefix_allowed_tokens_fn=format.allowed."
            )
        return codes

    def allowed(self, _: int, ids: Any) -> list[int]:
        """Return the ids that may follow `ids` (N,), for `generate`'s `prefix_allowed_tokens_fn`.

        They are the next codebook's codes, and after a whole frame the first id of `eos`.
        """
        done = len(self._after_sep(np.asarray(plain(ids), np.int64)))
        first = int(self._shifts[done % self.codebooks])
        may_end = done > 0 and done % self.codebooks == 0
        return [*range(first, first + self.codebook_size), *self._eos[:1].tolist() * may_end]

    def save(self, folder: StrPath) -> None:
        """Write `speech_format.json` into a folder, with a transformers tokenizer's files."""
        (folder := local_path(folder)).mkdir(parents=True, exist_ok=True)
        g2p = self.tokenizer._g2p if self.tokenizer else None
        save_tokenizer = isinstance(g2p, Pretrained) and getattr(g2p.model, "save_pretrained", None)
        if save_tokenizer:
            save_tokenizer(folder)
        saved = _HEADER | {name: getattr(self, name) for name in SETTINGS}
        saved["transformers_tokenizer"] = bool(save_tokenizer)
        saved["text"] = self.tokenizer.to_recipe() if self.tokenizer else None
        write_atomic(folder / _FILE, json.dumps(saved).encode())

    @classmethod
    def load(cls, folder: StrPath, *, g2p: Any = None) -> "SpeechFormat":
        """Read what `save` wrote. Pass a `g2p` function or a SentencePiece tokenizer again."""
        path = local_path(folder) / _FILE
        saved = parse_json(read_text(path, encoding=UTF8), path)
        if not isinstance(saved, dict) or any(saved.get(k) != v for k, v in _HEADER.items()):
            raise DataError(f"{path} is not version 1 of a speech format. Upgrade ttskit.")
        if missing := [k for k in (*SETTINGS, "text", "transformers_tokenizer") if k not in saved]:
            raise DataError(f"{path} lacks {', '.join(missing)}. Save the format again.")
        if saved["transformers_tokenizer"] and g2p is None:
            g2p = require("transformers", "This format").AutoTokenizer.from_pretrained(path.parent)
        tokenizer = saved["text"] and tokenizers.tokenizer(saved["text"], g2p=g2p)
        return cls(tokenizer, **{name: saved[name] for name in SETTINGS})

    def __repr__(self) -> str:
        return f"SpeechFormat({', '.join(f'{name}={getattr(self, name)}' for name in SETTINGS)})"


def flatten(arrays: Sequence[np.ndarray]) -> Flat:
    return np.concatenate(arrays, axis=None).astype(np.int64), list(map(len, arrays))


def _find_codes(
    symbols: list[str], token: str, codebooks: int, size: int | None
) -> tuple[int, int]:
    """Return the id of a tokenizer's first audio token, and the size of a codebook."""
    first = symbols.index(token.format(0)) if token.format(0) in symbols else len(symbols)
    numbered = takewhile(lambda pair: pair[1] == token.format(pair[0]), enumerate(symbols[first:]))
    found = sum(1 for _ in numbered)
    if found < codebooks * (size or 1) or (not size and found % codebooks):
        raise ValueError(
            f"The tokenizer has {found:,} tokens in a row from {token.format(0)!r}, which do not "
            f"make {codebooks} codebooks of {size or 'one size'}. Correct code_token or "
            "codebook_size, or leave code_token out to give the codes new ids."
        )
    return first, size or found // codebooks


def _refuse(bad: np.ndarray, flat: Flat, step: int, names: Any, kind: str, rule: str) -> None:
    """Name the first clip with a `bad` value. It has `step` values for each of its steps."""
    if bad.any():
        name = names[np.searchsorted(np.cumsum(flat[1]), bad.argmax() // step, "right")]
        raise DataError(f"Id {name!r} has {kind} {flat[0][bad.argmax()]}. {rule}.")
