"""Neural codecs in the form that `prepare(codec=...)` takes."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ttskit.errors import DataError, check_choice, require
from ttskit.fields import plain
from ttskit.parallel import Device, resolve_device

# Each kind of model, and its config's name for the number of codebooks.
_KINDS = {"mimi": "num_quantizers", "dac": "n_codebooks", "encodec": "num_quantizers"}


class Codec:
    """Encode waves `(S,)` at `sample_rate` as codes `(T, K)` with Mimi, DAC or EnCodec.

    `model` is a name on the Hugging Face Hub, such as "kyutai/mimi", a folder or the model itself.
    `codebooks` is K: how many codebooks to keep, by default all. Each has `codebook_size` entries.
    """

    def __init__(
        self, model: Any, *, codebooks: int | None = None, device: Device = "auto"
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = require("transformers", "A codec").AutoModel.from_pretrained(model)
        config: Any = getattr(model, "config", None)
        if (kind := getattr(config, "model_type", None)) not in _KINDS:
            raise ValueError(f"Codec takes Mimi, DAC or EnCodec, not a {type(model).__name__}.")
        most = getattr(config, _KINDS[kind])
        if codebooks is not None and codebooks not in range(1, most + 1):
            raise ValueError(f"codebooks={codebooks!r} must be from 1 to this model's {most}.")
        self._codebooks = int(codebooks or most)
        self._bandwidth = max(config.target_bandwidths) if kind == "encodec" else 0.0
        scaled = getattr(config, "normalize", False) or getattr(config, "chunk_length_s", None)
        if getattr(config, "audio_channels", 1) != 1 or scaled:
            raise ValueError("A stereo or chunked EnCodec is not supported. Use the 24 kHz one.")
        self.sample_rate: int = config.sampling_rate
        self.codebook_size: int = config.codebook_size
        weights = hashlib.sha256()  # a name says nothing about a model that was fine-tuned
        for tensor in model.state_dict().values():
            weights.update(tensor.float().cpu().numpy().tobytes())
        self.cache_key = f"{kind}-{weights.hexdigest()[:16]}-{self._codebooks}-codebooks"
        self._model = model.to(resolve_device(device)).eval()
        if model.device.type == "cpu":
            model.float()  # half precision is several times slower there

    @torch.inference_mode()
    def __call__(self, waves: Sequence[np.ndarray]) -> list[np.ndarray]:
        # One by one: padding would change a clip's last codes.
        return [self._encode(wave)[: self._codebooks].T.cpu().numpy() for wave in waves]

    def _encode(self, wave: np.ndarray) -> torch.Tensor:
        """Return codes (K, T)."""
        model, kind = self._model, self._model.config.model_type
        array = np.asarray(plain(wave))
        if array.ndim != 1 or not array.size or array.dtype.kind != "f":
            raise DataError(
                f"A wave is {array.dtype} of shape {array.shape}. Pass a list of mono waves "
                "(samples,), as floats from -1 to 1."
            )
        samples = torch.tensor(array, dtype=model.dtype, device=model.device)[None, None]
        if kind == "encodec":
            return model.encode(samples, bandwidth=self._bandwidth).audio_codes[0, 0]
        if kind == "mimi":
            return model.encode(samples, num_quantizers=self._codebooks).audio_codes[0]
        short = max(model.config.hop_length - len(wave), 0)  # DAC rounds its frames down
        samples = torch.nn.functional.pad(samples, (0, short))
        return model.encode(samples, n_quantizers=self._codebooks).audio_codes[0]

    @torch.inference_mode()
    def decode(self, codes: Any) -> np.ndarray:
        """Return the float32 wave `(S,)` of codes `(T, K)`."""
        model, codes = self._model, torch.as_tensor(codes).to(self._model.device, torch.int64)
        kind, most = model.config.model_type, self._codebooks
        if codes.ndim != 2 or not 1 <= codes.shape[1] <= most:
            raise DataError(
                f"The codes have shape {tuple(codes.shape)}. Pass one clip, as (frames, codebooks) "
                f"with at most {most} codebooks."
            )
        if len(bad := codes[(codes < 0) | (codes >= self.codebook_size)]):
            raise DataError(
                f"Code {int(bad[0])} is outside a codebook of {self.codebook_size}. Remove the "
                "padding, special ids and offsets first."
            )
        if not len(codes):  # a model that said nothing
            return np.zeros(0, np.float32)
        if kind == "encodec":
            decoded = model.decode(codes.T[None, None], [None])
        else:
            decoded = model.decode(audio_codes=codes.T[None])
        return decoded.audio_values.flatten().float().cpu().numpy()


class Encodec(Codec):
    """A `Codec` for transformers' EnCodec, whose codebooks are chosen by `bandwidth`.

    `model` is a name on the Hugging Face Hub, a folder or an `EncodecModel`. `bandwidth` is in
    kbit/s: at 24 kHz there are 75 frames a second, and 1.5, 3, 6, 12 and 24 give 2 to 32 codebooks.
    """

    def __init__(
        self,
        model: Any = "facebook/encodec_24khz",
        *,
        bandwidth: float = 6.0,
        device: Device = "auto",
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = require("transformers", "EnCodec").EncodecModel.from_pretrained(model)
        check_choice("bandwidth", bandwidth, model.config.target_bandwidths)
        super().__init__(model, device=device)
        self._bandwidth = bandwidth
        self.cache_key = f"{self.cache_key.rsplit('-', 2)[0]}-{bandwidth:g}kbps"
