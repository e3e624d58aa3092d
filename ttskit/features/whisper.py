"""Whisper on short clips, without paying for 30 seconds of window each.

Most of the work on a short clip goes into encoding the padding after it. So each clip is encoded
at its own length, and padding that was encoded once is appended for the decoder, which needs it to
know where to stop. Unlike filling a window with several clips, this leaves a transcript dependent
on its own clip alone.
"""

from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F

RATE = 16_000
WINDOW = 30 * RATE
MAX_TOKENS = 220  # CTranslate2 stops at 224, so a text this long may have been cut off
_UNSURE = -0.5  # a mean log probability below this gets the clip a whole window
_paddings = WeakKeyDictionary[Any, torch.Tensor]()  # by model


class Whisper(ABC):
    """What the two libraries that run Whisper share."""

    model: Any

    def hear(self, waves: list[np.ndarray], language: str | None) -> list[tuple[str, bool]]:
        """Return the text of each wave of up to 30 s, and whether it came to an end."""
        found = self._decode_all(waves, RATE, language)
        if unsure := [i for i, (_, score) in enumerate(found) if score < _UNSURE]:
            again = self._decode_all([waves[i] for i in unsure], WINDOW, language)
            for i, result in zip(unsure, again):
                found[i] = result
        return [(text, score > -np.inf) for text, score in found]

    @torch.inference_mode()
    def _decode_all(
        self, waves: list[np.ndarray], margin: int, language: str | None
    ) -> list[tuple[str, float]]:
        states = self._encode_padding().repeat(len(waves), 1, 1)
        for row, wave in zip(states, waves):
            own = self.encode(np.pad(wave, (0, margin))[:WINDOW])
            row[: len(own)] = own
        size = 16 if states.shape[2] < 1024 else 6  # from "medium" up, a window takes 0.3 to 0.5 GB
        return [result for some in states.split(size) for result in self.decode(some, language)]

    def _encode_padding(self) -> torch.Tensor:
        if self.model not in _paddings:
            # Padding lies 80 dB below a window's peak, so a beep gives it a realistic level.
            beep = 0.05 * np.sin(np.arange(RATE // 4, dtype=np.float32) / 5)
            _paddings[self.model] = self.encode(np.pad(beep, (0, WINDOW - len(beep))))
        return _paddings[self.model]

    @abstractmethod
    def encode(self, wave: np.ndarray) -> torch.Tensor:
        """Return the encoder's states `(frames, width)`, one for each 20 ms of the wave."""

    @abstractmethod
    def decode(self, states: torch.Tensor, language: str | None) -> list[tuple[str, float]]:
        """Return each window's greedy text and mean log probability: -inf if it did not end."""


class TorchWhisper(Whisper):
    """The model of a transformers pipeline."""

    def __init__(self, pipeline: Any) -> None:
        self.model, self.tokenizer = pipeline.model, pipeline.tokenizer
        self.mel = pipeline.feature_extractor

    def encode(self, wave: np.ndarray) -> torch.Tensor:
        encoder = self.model.get_encoder()  # whose own `forward` insists on 30 s
        mel = self.mel(wave, sampling_rate=RATE, padding="longest", return_tensors="pt")
        x = mel.input_features.to(self.model.device, self.model.dtype)
        x = F.gelu(encoder.conv2(F.gelu(encoder.conv1(x)))).transpose(1, 2)
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            x = x + layer.self_attn(layer.self_attn_layer_norm(x))[0]
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return encoder.layer_norm(x)[0]

    def decode(self, states: torch.Tensor, language: str | None) -> list[tuple[str, float]]:
        from transformers.modeling_outputs import BaseModelOutput

        end, scores = self.tokenizer.eos_token_id, list[torch.Tensor]()

        def watch(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            """Score each step, and end a text that repeats itself, since the batch waits for it."""
            runs = F.pad(ids, (8, 0)).unfold(1, 8, 1)
            stuck = ((runs == runs[:, -1:]).all(2).sum(1) > 3) | (len(scores) >= MAX_TOKENS)
            best = logits.log_softmax(1).amax(1).masked_fill(stuck, -torch.inf)
            scores.append(best.masked_fill(ids[:, -1] == end, torch.nan))
            logits[stuck, end] = torch.inf
            return logits

        ids = self.model.generate(
            encoder_outputs=BaseModelOutput(states),
            language=language,
            num_beams=1,
            max_new_tokens=MAX_TOKENS + 1,
            logits_processor=[watch],
            return_timestamps=False,
            force_unique_generate_call=True,
        )
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return list(zip(texts, torch.stack(scores).nanmean(0).tolist()))


class FasterWhisper(Whisper):
    """A `faster_whisper.WhisperModel`, which runs on CTranslate2."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.languages = [c for c in model.supported_languages if self._id(f"<|{c}|>")]

    def _id(self, token: str) -> int | None:
        return self.model.hf_tokenizer.token_to_id(token)

    def encode(self, wave: np.ndarray) -> torch.Tensor:
        from ctranslate2 import DataType, Device

        states = self.model.encode(self.model.feature_extractor(wave, padding=0))
        return torch.tensor(np.array(states.to(DataType.float32).to_device(Device.cpu)))[0]

    def decode(self, states: torch.Tensor, language: str | None) -> list[tuple[str, float]]:
        from ctranslate2 import StorageView

        model, view = self.model.model, StorageView.from_array(states.numpy())
        if not model.is_multilingual:
            tasks: list[list[str]] = [[]] * len(states)
        elif language:
            tasks = [[f"<|{language}|>", "<|transcribe|>"]] * len(states)
        else:
            tasks = [[ranked[0][0], "<|transcribe|>"] for ranked in model.detect_language(view)]
        prompts = [["<|startoftranscript|>", *task, "<|notimestamps|>"] for task in tasks]
        results = model.generate(view, prompts, beam_size=1, return_scores=True)
        found = [(result.sequences_ids[0], result.scores[0]) for result in results]
        decode = self.model.hf_tokenizer.decode
        return [(decode(ids), score if len(ids) < MAX_TOKENS else -np.inf) for ids, score in found]
