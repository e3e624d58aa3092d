"""Speech formats: chat templates, audio tokens that exist already, and a saved model's folder."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import ttskit as tk
from tests.releases.conftest import FIXTURES
from tests.support import child_env, need_model
from tests.toys import make_speech, tone_corpus

MARKERS = {"bos": [], "sep": [7, 60, 61], "eos": [7, 62]}  # 7 is a text id too


@pytest.fixture
def data(tmp_path):
    return tk.SpeechLMDataset(make_speech(tmp_path / "store", 9), prompt_by="speaker", **MARKERS)


def test_markers_of_several_ids_and_the_loss_on_all_of_eos(data):
    def spell(clip):
        codes = [20 + 16 * k + code for frame in clip["codes"] for k, code in enumerate(frame)]
        return [*clip["tokens"], 7, 60, 61, *codes, 7, 62]

    clips = {clip["id"]: clip for clip in data._store}
    for item, planned in zip(data, data.lengths("tokens")):
        clip, prompt = clips[item["id"]], clips[item["prompt_id"]]
        ids, learnt = spell(prompt) + spell(clip), clip["codes"].size + 2
        assert item["tokens"].tolist() == ids[:-1] and len(ids) - 1 <= planned
        assert item["targets"].tolist() == [-100] * (len(ids) - 1 - learnt) + ids[-learnt:]
        assert data.encode(clip["tokens"], prompt=prompt).tolist() == ids[:-learnt]
        assert np.array_equal(data.decode(ids), clip["codes"])
    assert data.vocab_size == 63


def test_only_the_next_codebook_is_allowed_and_the_end_after_a_whole_frame(data):
    start, first, second = [3, 7, 60, 61], [*range(20, 36)], [*range(36, 52)]
    steps = [data.format.allowed(0, torch.tensor(start + x)) for x in ([], [20], [20, 36])]
    assert steps == [first, second, [*first, 7]]


def test_a_saved_format_needs_no_store_and_numbers_another_store_alike(tmp_path):
    tk.SpeechFormat("bytes", codebooks=2, codebook_size=64, eos=[1, 2]).save(tmp_path / "model")
    loaded = tk.SpeechFormat.load(tmp_path / "model")
    prompt = {"text": "b", "codes": [[0, 5]]}
    assert loaded.encode("a", prompt=prompt).tolist() == [
        385,
        99,
        386,
        257,
        326,
        1,
        2,
        385,
        98,
        386,
    ]
    store = make_speech(tmp_path / "store", 3)
    assert tk.SpeechLMDataset(store, format=loaded)[0]["tokens"][0] == 385
    with pytest.raises(ValueError, match="format= already holds"):
        tk.SpeechLMDataset(store, format=loaded, bos=1)
    path = tmp_path / "model/speech_format.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": 2}), encoding="utf-8")
    with pytest.raises(tk.DataError, match="not version 1"):
        tk.SpeechFormat.load(path.parent)


def one_frame(waves):
    return [[[1, 2]] for _ in waves]


one_frame.sample_rate = 16_000


def test_a_store_of_another_tokenizer_is_refused(tmp_path):
    store = tk.prepare(tone_corpus(tmp_path, 2), mel=None, text="characters", codec=one_frame)
    with pytest.raises(tk.DataError, match="another tokenizer"):
        tk.SpeechLMDataset(store, format=tk.SpeechFormat("bytes", codebooks=2, codebook_size=4))


@pytest.mark.slow
def test_audio_tokens_that_the_tokenizer_has_are_used(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "say": 1, "hi": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_tokens(["<go>", "<end>", *(f"<|s_{n}|>" for n in range(10)), "<laugh>"])
    corpus = tone_corpus(tmp_path, 1).with_columns(text="hi <laugh>")
    store = tk.prepare(corpus, mel=None, text=words, codec=one_frame)
    data = tk.SpeechLMDataset(store, bos="say", sep="<go>", eos="<end>", code_token="<|s_{}|>")
    assert (data.vocab_size, data.codebook_size) == (words.get_vocab_size(), 5)
    assert data[0]["tokens"].tolist() == words.encode("say hi <laugh><go><|s_1|><|s_7|>").ids
    with pytest.raises(ValueError, match="10 tokens in a row.*2 codebooks of 8"):
        tk.SpeechLMDataset(store, code_token="<|s_{}|>", codebook_size=8)
    with pytest.raises(tk.DataError, match="text id 6.*outside the codes"):
        data.encode("<|s_1|>")

    data.format.save(tmp_path)
    assert tk.SpeechFormat.load(tmp_path, g2p=words).encode("hi").tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no tokenizer for 'hi'"):
        tk.SpeechFormat.load(tmp_path).encode("hi")


def test_the_layout_of_orpheus():
    """The expected ids follow Orpheus-TTS's `_format_prompt` and `turn_token_into_id`."""
    orpheus = tk.SpeechFormat(
        text_size=156_938, codebooks=7, codebook_size=4096, offset=128_266,
        bos=[128_259, 128_000], sep=[128_009, 128_260, 128_261, 128_257], eos=[128_258, 128_262],
    )  # fmt: skip
    assert orpheus.encode([42]).tolist() == [128259, 128000, 42, 128009, 128260, 128261, 128257]
    custom_tokens = np.array([15, 4106, 8203, 12298, 16394, 20490, 28681])
    assert orpheus.decode(128_256 + custom_tokens).tolist() == [[5, 0, 1, 0, 0, 0, 4095]]


SPEAK = """
import sys, torch, transformers, ttskit as tk
format = tk.SpeechFormat.load(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
start = torch.tensor(format.encode("Hello"))[None]
ids = model.generate(
    start, prefix_allowed_tokens_fn=format.allowed, eos_token_id=format.eos, max_new_tokens=4
)
codes = format.decode(ids[0])
wave = tk.codebooks.Codec(sys.argv[2], codebooks=format.codebooks).decode(codes)
print(len(codes), len(wave), abs(wave).max() > 0)
"""


@pytest.mark.slow
def test_a_chat_model_trains_on_packed_mimi_codes_and_speaks_from_its_folder(tmp_path):
    name, mimi = need_model("HuggingFaceTB/SmolLM2-135M-Instruct"), need_model("kyutai/mimi")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, demo = AutoTokenizer.from_pretrained(name), tk.demo_corpus()
    corpus, codec = demo[demo["seconds"] < 1.2][:3], tk.codebooks.Codec(mimi, codebooks=2)
    store = tk.prepare(corpus, mel=None, text=tokenizer, codec=codec)

    def chat(text, speech):
        turns = [{"role": "system", "content": "Speak."}, {"role": "user", "content": text}]
        turns.append({"role": "assistant", "content": speech})
        return tokenizer.apply_chat_template(turns, tokenize=False)

    bos, sep, eos = chat("@", "@").split("@")
    data = tk.SpeechLMDataset(store, bos=bos, sep=sep, eos=eos, codebook_size=2048)
    whole = tokenizer.encode(chat(corpus[0]["text"], ""))
    assert [*data.encode(corpus[0]["text"]), *data.eos] == whole

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.resize_token_embeddings(data.vocab_size, mean_resizing=False)
    [packed], [padded] = (tk.Loader(data, max_frames=256, pack=pack) for pack in (True, False))
    assert packed["tokens"].shape[0] == 1 and len(packed["id"]) == 3
    with torch.no_grad():
        expected = model(**padded.for_transformers(model)).loss.item()
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.01), []
    for _ in range(2):
        (loss := model(**packed.for_transformers(model)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(expected, abs=1e-3) and losses[1] < losses[0]

    model.save_pretrained(tmp_path / "model")
    data.format.save(tmp_path / "model")
    command = [sys.executable, "-c", SPEAK, tmp_path / "model", mimi]
    env = child_env(TTSKIT_CACHE=str(tmp_path / "empty"))
    frames, samples, audible = subprocess.check_output(command, env=env, text=True).split()
    assert int(samples) == 1920 * int(frames) > 0 and audible == "True"


def test_version_1_of_the_file_opens():
    loaded = tk.SpeechFormat.load(FIXTURES / "v3/speech_format")
    assert loaded.encode("ba").tolist() == [2, 1, 11]
    assert loaded.decode([2, 1, 11, 4, 10, 12, 1]).tolist() == [[1, 3]]
