import numpy as np
import pytest
import torch

import ttskit as tk
from ttskit.batching.transforms import RandomSegments


@pytest.mark.parametrize("preset", ["hifigan", "vocos"])
def test_a_segments_mel_is_the_mel_of_its_wave(preset):
    store = tk.prepare(tk.demo_corpus()[:6], mel=preset, wave=True)
    loader = tk.Loader(store, batch_size=6, transform=RandomSegments(32, mel=store.recipe))
    [first], [second] = list(loader), list(loader)
    assert first["wave"].shape == (6, 32 * 256) and first["mel_lengths"].tolist() == [32] * 6
    for wave, mel in zip(first["wave"], first["mel"]):
        again = tk.log_mel(wave, store.recipe["sample_rate"], mel=preset)
        np.testing.assert_allclose(again[2:30], mel[2:30], atol=1e-3)  # the ends see reflections
    assert sorted(first["segment_start"]) != sorted(second["segment_start"])


def test_every_start_occurs_and_short_clips_are_padded():
    items = [{"mel": np.ones((n, 80)), "wave": np.ones(256 * n + 9)} for n in (6, 2)]
    crop, batch = RandomSegments(4, mel="hifigan"), tk.collate(items)
    cuts = [crop(batch, torch.Generator().manual_seed(seed)) for seed in range(40)]
    assert {tuple(cut["segment_start"].tolist()) for cut in cuts} == {(0, 0), (1, 0), (2, 0)}
    assert cuts[0]["mel"][1, :, 0].tolist() == pytest.approx([1, 1, -11.5129, -11.5129], abs=1e-4)
    assert cuts[0]["wave"].sum(1).tolist() == cuts[0]["wave_lengths"].tolist() == [1024, 512]
    with pytest.raises(tk.DataError, match="hop of 512"):
        RandomSegments(4, mel="bigvgan_44k")(batch, torch.Generator())
