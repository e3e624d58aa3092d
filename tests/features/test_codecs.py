import re

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.support import need_model
from ttskit.audio import resample

pytestmark = pytest.mark.slow


def test_mimi_keeps_its_own_codes_and_the_words(data, tmp_path):
    jiwer, mimi = pytest.importorskip("jiwer"), need_model("kyutai/mimi")
    whisper = need_model("openai/whisper-tiny")
    from transformers import MimiModel, pipeline

    corpus = tk.read_corpus(data / "ljspeech/LJSpeech-1.1")[[1, 7, 12, 19]]
    model = MimiModel.from_pretrained(mimi)
    codec = tk.codebooks.Codec(model, device="cpu")
    store = tk.prepare(corpus, tmp_path, mel=None, codec=codec)
    [batch] = tk.Loader(store, batch_size=4, shuffle=False)
    waves = [corpus.load_audio(row, sample_rate=24_000)[0] for row in range(4)]
    with torch.no_grad():
        own = model.encode(torch.from_numpy(waves[1])[None, None]).audio_codes[0].T
    assert np.array_equal(store[1]["codes"], own) and codec.codebook_size == 2048
    fewer = tk.codebooks.Codec(model, codebooks=8, device="cpu")
    assert np.array_equal(fewer(waves[1:2])[0], own[:, :8])
    assert store.lengths("codes").tolist() == [-(-len(wave) // 1920) for wave in waves]

    def word_errors(waves):
        heard = [
            asr(resample(w, 24_000, 16_000), generate_kwargs={"language": "en"})["text"]
            for w in waves
        ]
        texts = ([re.sub(r"[^a-z]+", " ", x.lower()) for x in xs] for xs in (corpus["text"], heard))
        return jiwer.wer(*texts)

    asr = pipeline("automatic-speech-recognition", whisper, device="cpu", num_beams=1)
    decoded = [codec.decode(x[:n]) for x, n in zip(batch["codes"], batch["codes_lengths"])]
    before, after = word_errors(waves), word_errors(decoded)
    assert before < 0.25 and after <= before + 0.05


@pytest.mark.parametrize("kind", ["dac", "encodec"])
@torch.no_grad()
def test_the_real_classes_with_random_weights(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    wave = torch.randn(1, 1, 9000) / 4
    if kind == "dac":
        config = transformers.DacConfig(encoder_hidden_size=4, decoder_hidden_size=32)
        model = transformers.DacModel(config).eval()
        own = model.encode(wave).audio_codes[:, :3]
        sound = model.decode(audio_codes=own).audio_values
    else:
        config = transformers.EncodecConfig(num_filters=4, hidden_size=8, num_lstm_layers=1)
        model = transformers.EncodecModel(config).eval()
        for layer in model.quantizer.layers:  # a new model's codebooks are all zero
            layer.codebook.embed.normal_(0, 0.1)
        own = model.encode(wave, bandwidth=3.0).audio_codes[0, :, :3]
        sound = model.decode(own[None], [None]).audio_values
    model.save_pretrained(tmp_path)
    codec = tk.codebooks.Codec(tmp_path, codebooks=3, device="cpu")
    codes, tiny = codec([wave[0, 0].numpy(), np.zeros(100, np.float32)])
    assert np.array_equal(codes, own[0].T) and len(np.unique(codes)) > 1 and tiny.shape == (1, 3)
    np.testing.assert_allclose(codec.decode(codes), sound.flatten(), atol=1e-6)
    assert codec.decode(codes[:0]).shape == (0,)

    whole = tk.codebooks.Codec(model, device="cpu")
    assert whole([wave[0, 0].numpy()])[0].shape[1] == {"dac": 9, "encodec": 32}[kind]
    assert whole.cache_key != codec.cache_key == tk.codebooks.Codec(model, codebooks=3).cache_key
    faults = {
        "Code 1024 is outside": lambda: codec.decode([[1, 1024, 1]]),
        r"shape \(1, 1, 3\)": lambda: codec.decode([[[1, 2, 3]]]),
        "at most 3 codebooks": lambda: codec.decode(codes[:5].T),
        "A wave is int16": lambda: codec([np.ones(999, np.int16)]),
        r"shape \(\)\. Pass a list": lambda: codec(wave[0, 0].numpy()),
        r"shape \(2, 9\)": lambda: codec([np.ones((2, 9))]),
        "codebooks=33 must be": lambda: tk.codebooks.Codec(model, codebooks=33),
        "not a Linear": lambda: tk.codebooks.Codec(torch.nn.Linear(1, 1)),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()

    model.half().save_pretrained(tmp_path)
    assert tk.codebooks.Codec(tmp_path, device="cpu")._model.dtype == torch.float32


def test_encodec_keeps_its_released_cache_key():
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(num_filters=4, hidden_size=8, num_lstm_layers=1)
    model = transformers.EncodecModel(config)
    model.state_dict = lambda: {"weight": torch.zeros(1)}  # SHA-256 of four zero bytes
    key = tk.codebooks.Encodec(model, bandwidth=1.5, device="cpu").cache_key
    assert key == "encodec-df3f619804a92fdb-1.5kbps"
