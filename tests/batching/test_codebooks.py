import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ttskit as tk
from ttskit.batching import codebooks


@st.composite
def batches(draw):
    """Draw a padded batch, a copy with rubbish in its padding, its lengths, and delays."""
    delays = draw(st.lists(st.integers(0, 6), min_size=1, max_size=5))
    lengths = torch.tensor(draw(st.lists(st.integers(0, 7), min_size=1, max_size=4)))
    shape = len(lengths), max(lengths) + draw(st.integers(0, 2)), len(delays)
    codes = torch.randint(
        16, shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))
    )
    padding = (torch.arange(shape[1]) >= lengths[:, None])[:, :, None]
    return codes.masked_fill(padding, 0), codes.masked_fill(padding, 16), lengths, delays


@given(batches())
def test_delay_matches_a_loop_and_is_undone(batch):
    clean, codes, lengths, delays = batch
    expected = np.full((len(codes), codes.shape[1] + max(delays), len(delays)), 16)
    for row, frame, k in np.ndindex(*codes.shape):
        if frame < lengths[row]:
            expected[row, frame + delays[k], k] = codes[row, frame, k]
    delayed = codebooks.delay(codes, lengths, fill=16, delays=delays)
    assert np.array_equal(delayed[0], expected)
    torch.testing.assert_close(codebooks.undelay(*delayed, delays=delays), (clean, lengths))


@given(batches())
def test_flatten_matches_a_loop_and_is_undone(batch):
    clean, codes, lengths, delays = batch
    flat, steps = codebooks.flatten(codes, lengths, codebook_size=16)
    for row, frames in enumerate(codes.tolist()):
        spelt = [code + 16 * k for frame in frames[: lengths[row]] for k, code in enumerate(frame)]
        assert flat[row, : steps[row]].tolist() == spelt
    inner = codebooks.remove_ends(*codebooks.add_ends(flat, steps, start=98, end=99))
    undone = codebooks.unflatten(*inner, codebooks=len(delays), codebook_size=16)
    torch.testing.assert_close(undone, (clean, lengths))


@given(batches())
def test_ends_survive_a_delay(batch):
    clean, codes, lengths, _ = batch
    marked, steps = codebooks.add_ends(codes, lengths, start=17, end=18)
    assert (marked[:, 0] == 17).all() and (marked[range(len(codes)), steps - 1] == 18).all()
    undone = codebooks.remove_ends(*codebooks.undelay(*codebooks.delay(marked, steps, fill=16)))
    torch.testing.assert_close(undone, (clean, lengths))


def test_faults_give_both_numbers():
    codes, lengths = torch.full((1, 5, 8), 1500), torch.tensor([5])
    faults = {
        "code 1500 .* 1024": lambda: codebooks.flatten(codes, lengths, codebook_size=1024),
        "4 delays.* 8 codebooks": lambda: codebooks.delay(codes, lengths, fill=0, delays=range(4)),
        "fill=1500 is also a real code": lambda: codebooks.delay(codes, lengths, fill=1500),
        "end=1500 is also": lambda: codebooks.add_ends(codes, lengths, start=1, end=1500),
        r"\[6\] do not fit .*\(1, 5, 8\)": lambda: codebooks.delay(codes, lengths + 1, fill=0),
        r"\[5\] do not fit .*from 7": lambda: codebooks.undelay(codes, lengths),
        r"not \(5, 8\)": lambda: codebooks.delay(codes[0], lengths, fill=0),
        "multiple of 2": lambda: codebooks.unflatten(
            codes[:, :, 0], lengths, codebooks=2, codebook_size=1024
        ),
        "codebook 0: code 1500": lambda: codebooks.unflatten(
            codes[:, :, 0], lengths - 1, codebooks=2, codebook_size=1024
        ),
    }
    for message, fault in faults.items():
        with pytest.raises(tk.DataError, match=message):
            fault()


@pytest.mark.slow
def test_encodec_on_the_real_class_with_random_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.EncodecConfig(num_filters=4, hidden_size=8, num_lstm_layers=1)
    model = transformers.EncodecModel(config).eval()
    corpus = tk.demo_corpus()[:2]
    wave = torch.from_numpy(corpus.load_audio(1, sample_rate=24_000)[0])[None, None]
    with torch.no_grad():  # a new model's codebooks are all zero
        frames = model.encoder(wave)[0].T
        for layer in model.quantizer.layers:
            layer.codebook.embed.normal_(0, 0.01)
        model.quantizer.layers[0].codebook.embed[: len(frames)] = frames[:1024]
        expected = model(wave, bandwidth=3.0)
    model.save_pretrained(tmp_path)
    codec = codebooks.Encodec(tmp_path, bandwidth=3.0, device="cpu")
    codes = tk.prepare(corpus, mel=None, codec=codec)[1]["codes"]
    assert codes.shape == (-(-wave.shape[2] // 320), 4) and len(np.unique(codes)) > 1
    assert np.array_equal(codes.T, expected.audio_codes[0, 0])
    assert np.allclose(codec.decode(codes)[: wave.shape[2]], expected.audio_values[0, 0], atol=1e-5)

    assert codebooks.Encodec(model, bandwidth=3, device="cpu").cache_key == codec.cache_key
    assert codebooks.Encodec(model, device="cpu").cache_key != codec.cache_key
    model.quantizer.layers[0].codebook.embed += 1
    assert codebooks.Encodec(model, bandwidth=3, device="cpu").cache_key != codec.cache_key
    with pytest.raises(ValueError, match="bandwidth=5 is unknown"):
        codebooks.Encodec(model, bandwidth=5)
