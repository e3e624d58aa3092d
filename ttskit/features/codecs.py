"""Neural codecs in the form that `prepare(codec=...)` takes."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ttskit.errors import check_choice, require
from ttskit.parallel import resolve_device


class Encodec:
    """transformers' EnCodec: waves `(S,)` at `sample_rate` to codes `(T, K)`, and back.

    `model` is a name on the Hugging Face Hub, a folder or an `EncodecModel`. `bandwidth` is in
    kbit/s: at 24 kHz there are 75 frames a second, and 1.5, 3, 6, 12 and 24 give 2 to 32 codebooks.
    """

    def __init__(
        self,
        model: Any = "facebook/encodec_24khz",
        *,
        bandwidth: float = 6.0,
        device: torch.device | str | int = "auto",
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = require("transformers", "EnCodec").EncodecModel.from_pretrained(model)
        config = model.config
        if config.audio_channels != 1 or config.normalize or config.chunk_length_s:
            raise ValueError(
                "Only a mono EnCodec without chunks or scales fits: use the 24 kHz one."
            )
        check_choice("bandwidth", bandwidth, config.target_bandwidths)
        self.sample_rate: int = config.sampling_rate
        self.codebook_size: int = config.codebook_size
        weights = hashlib.sha256()  # a name says nothing about a model that was fine-tuned
        for tensor in model.state_dict().values():
            weights.update(tensor.float().cpu().numpy().tobytes())
        self.cache_key = f"encodec-{weights.hexdigest()[:16]}-{bandwidth:g}kbps"
        self._model, self._bandwidth = model.to(resolve_device(device)).eval(), bandwidth

    @torch.inference_mode()
    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        codes = []
        for wave in waves:  # one by one: padding would change a clip's last codes
            samples = torch.tensor(wave, dtype=self._model.dtype, device=self._model.device)
            encoded = self._model.encode(samples[None, None], bandwidth=self._bandwidth)
            codes.append(encoded.audio_codes[0, 0].T.cpu().numpy())
        return codes

    @torch.inference_mode()
    def decode(self, codes: Any) -> np.ndarray:
        """Return the float32 wave `(S,)` of codes `(T, K)`."""
        frames = torch.as_tensor(codes).to(self._model.device, torch.int64).T[None, None]
        return self._model.decode(frames, [None]).audio_values[0, 0].float().cpu().numpy()
