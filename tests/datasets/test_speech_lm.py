import json
import pickle
import tempfile
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import ttskit as tk
from tests.toys import assert_all_same, make_speech, tone_corpus

SIZES = {"text_size": 20, "codebook_size": 16}  # so codes are 20 to 51, and bos, sep, eos 52 to 54


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_speech(tmp_path_factory.mktemp("speech"), 90)


def spell(clip):
    codes = [20 + 16 * k + code for frame in clip["codes"] for k, code in enumerate(frame)]
    return [52, *clip["tokens"], 53, *codes, 54]


def prompts(data, epoch):
    data.set_epoch(epoch)
    return [item["prompt_id"] for item in data]


@pytest.mark.parametrize("prompt_by", [None, "speaker"])
def test_a_sequence_is_the_prompt_then_the_clip_with_a_loss_on_its_speech(store, prompt_by):
    data = tk.SpeechLMDataset(store, prompt_by=prompt_by)
    assert (data.vocab_size, data.codebooks, data.codebook_size) == (55, 2, 16)
    for item, clip, planned in zip(data, store, data.lengths("tokens"), strict=True):
        prompt = store[int(item["prompt_id"][1:])] if prompt_by else None
        ids, speech = (spell(prompt) if prompt else []) + spell(clip), clip["codes"].size + 1
        assert item["id"] == clip["id"] and item["tokens"].tolist() == ids[:-1]
        assert item["targets"].tolist() == [-100] * (len(ids) - 1 - speech) + ids[-speech:]
        assert planned >= len(ids) - 1 if prompt_by else planned == len(ids) - 1
        assert data.encode(clip["tokens"], prompt=prompt).tolist() == ids[:-speech]
        for form in ids, item["targets"], torch.tensor(ids[-speech:-1] + [20]), ids + [0, 0]:
            assert np.array_equal(data.decode(form), clip["codes"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no prompt", "ignore:.*repeating")
@settings(max_examples=25)
@given(st.data())
def test_prompted_epochs_keep_every_promise(choose):
    def draw(low, high):
        return choose.draw(st.integers(low, high))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        whole = make_speech(folder, draw(8, 70), speakers=draw(1, 9), seed=draw(0, 9))
        store, longest = whole[1 :: draw(1, 2)], draw(2, 12)
        data = tk.SpeechLMDataset(store, prompt_by="speaker", max_prompt_frames=longest, **SIZES)
        clips, cap, ranks = {clip["id"]: clip for clip in store}, draw(60, 300), draw(1, 3)
        allowed = {
            name: {
                k
                for k, x in clips.items()
                if x["speaker"] == clip["speaker"] and len(x["codes"]) <= longest
            }
            - {name}
            for name, clip in clips.items()
        }
        assert data.unprompted == sum(not others for others in allowed.values())
        weights = np.arange(len(store)) % 3 if draw(0, 1) else None
        options = {"pack": draw(0, 3) > 0, "weights": weights, "uneven": "repeat", "workers": 0}
        loaders = [
            tk.Loader(data, max_frames=cap, rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        steps, before = len(loaders[0]), {}
        for _ in range(3):
            passes, now = [list(loader) for loader in loaders], {}
            assert [len(batches) for batches in passes] == [steps] * ranks
            for batch in sum(passes, []):
                assert batch["tokens"].numel() <= cap
                now |= zip(batch["id"], batch["prompt_id"])
            assert weights is not None or now.keys() == clips.keys()
            for name, prompt in now.items():
                assert prompt in (allowed[name] or {None})
                assert len(allowed[name]) < 2 or prompt != before.get(name)
            before = now


def test_prompts_depend_on_the_seed_and_the_epoch_alone(store):
    first, again, other = (
        tk.SpeechLMDataset(store, prompt_by="speaker", seed=s) for s in (0, 0, 1)
    )
    epochs = [prompts(first, epoch) for epoch in range(9)]
    assert prompts(pickle.loads(pickle.dumps(again)), 5) == epochs[5]
    assert prompts(other, 0) not in epochs
    assert {len(set(turns)) for turns in zip(*epochs)} == {9}  # 30 clips make bands of 10
    assert len(Counter(sum(epochs, []))) == len(store)


def test_prompts_are_pinned(store):
    """If this fails, saved runs would resume with other prompts."""
    items = [{"id": n, "voice": 0, "tokens": [1], "codes": [1] * (1 + n % 7)} for n in range(40)]
    data = tk.SpeechLMDataset(tk.write_store(store.path.parent / "pin", items), prompt_by="voice")
    assert prompts(data, 2)[:6] == [31, 20, 15, 18, 37, 18]


def test_lone_unknown_and_repeated_clips_are_not_prompted_by_themselves(tmp_path):
    speakers = ["ann", "bo", "", "bo", ""]
    items = [{"id": n, "speaker": x, "tokens": [1], "codes": [n]} for n, x in enumerate(speakers)]
    store = tk.write_store(tmp_path, items)
    with pytest.warns(UserWarning, match="4 of 7 items get no prompt"):
        data = tk.SpeechLMDataset(store[[0, 0, 1, 1, 2, 3, 4]], prompt_by="speaker")
    assert prompts(data, 0) == prompts(data, 1) == [None, None, 3, 3, None, 1, None]
    assert data.unprompted == 4 and "4 without a prompt" in repr(data)


def encode_tones(corpus, folder):
    def codec(waves):  # the number of zero crossings tells the tones apart
        return [[[np.count_nonzero(np.diff(wave > 0))]] for wave in waves]

    codec.sample_rate = 22_050
    return tk.prepare(corpus, folder, mel=None, text="bytes", codec=codec)


@pytest.mark.filterwarnings("ignore:.*no prompt")
@pytest.mark.parametrize("by", ["speaker", "speaker_id"])
def test_strangers_never_prompt_each_other(tmp_path, by):
    def found(store):
        return prompts(tk.SpeechLMDataset(store, prompt_by=by), 0)

    corpus = tone_corpus(tmp_path, 4)
    store = encode_tones(corpus.with_columns(speaker=["", "ann", "", "ann"]), tmp_path / "some")
    assert found(store) == [None, "t3", None, "t1"] and found(store[::2]) == [None, None]
    a, b = (encode_tones(corpus[n::2].with_columns(speaker=""), tmp_path / f"{n}") for n in (0, 1))
    assert found(a) == ["t2", "t0"]  # one corpus without speakers, such as LJSpeech, has one
    assert found(tk.open_store([a.path, b.path])) == [None] * 4
    with pytest.warns(UserWarning, match="no speaker"):
        joined = tk.concat({n: corpus[:2].with_columns(speaker="") for n in "ab"})
    assert found(encode_tones(joined, tmp_path / "joined")) == [None] * 4


@pytest.mark.parametrize("copy", ["the same rows", "copied files", "corrected texts"])
def test_a_clip_in_two_joined_stores_never_prompts_itself(tmp_path, copy):
    corpus = tone_corpus(tmp_path, 3).with_columns(speaker="ann", text="Yes.")
    other = {
        "the same rows": corpus,
        "copied files": corpus.with_columns(audio=tone_corpus(tmp_path / "copies", 3)["audio"]),
        "corrected texts": corpus.with_columns(text="Yes, it is."),
    }[copy].with_columns(id=["u0", "u1", "u2"])
    stores = [encode_tones(each, tmp_path / f"{n}").path for n, each in enumerate([corpus, other])]
    data = tk.SpeechLMDataset(tk.open_store(stores), prompt_by="speaker")
    turns = zip(*(prompts(data, epoch) for epoch in range(6)))
    assert [{name[1] for name in each} for each in turns] == [{*"12"}, {*"02"}, {*"01"}] * 2


def test_joined_stores_without_audio_know_their_copies_too(store, tmp_path):
    both = tk.open_store([store.path, tk.write_store(tmp_path, store).path])[np.r_[:6, 90:96]]
    data = tk.SpeechLMDataset(both, prompt_by="speaker")
    assert prompts(data, 0) == prompts(data, 1) == ["c3", "c4", "c5", "c0", "c1", "c2"] * 2


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Wrapper(data)])
def test_a_prompted_dataset_cannot_be_split_afterwards(store, wrap):
    data = tk.SpeechLMDataset(store, prompt_by="speaker")
    data.set_epoch(1)
    train, _ = random_split(wrap(data), [70, 20])
    for read in (
        lambda: list(DataLoader(train, 8, collate_fn=tk.collate)),
        lambda: list(DataLoader(train, None)),
        lambda: tk.Loader(train, batch_size=8),
        lambda: tk.Loader(tk.SpeechLMDataset(store) + data, batch_size=8),
    ):
        with pytest.raises(tk.DataError, match="random_split.*Split or join the stores first"):
            read()
    assert len(list(DataLoader(wrap(data), 45, collate_fn=tk.collate))) == 2
    plain, _ = random_split(wrap(tk.SpeechLMDataset(store)), [70, 20])
    assert len(list(DataLoader(plain, 35, collate_fn=tk.collate))) == 2


def test_datasets_with_other_vocabularies_do_not_join(store):
    first, second = (tk.SpeechLMDataset(store, codebook_size=size) for size in (16, 32))
    with pytest.raises(tk.DataError, match="codebook_size=16.*codebook_size=32"):
        tk.Loader(first + second, batch_size=4)
    assert len(tk.Loader(first + first, batch_size=4)) == 45


def test_the_sides_of_a_split_share_a_vocabulary(tmp_path):
    items = [{"tokens": [3], "codes": [[1, 2]]}, {"tokens": [70], "codes": [[1000, 5]]}]
    store = tk.write_store(tmp_path, items)
    assert {tk.SpeechLMDataset(store[[row]]).vocab_size for row in (0, 1)} == {71 + 2048 + 3}


def test_a_token_manifest_gives_the_stores_items_without_opening_files_for_lengths(tmp_path):
    records = []
    for n in range(6):
        np.save(tmp_path / f"{n}.npy", np.full((2, n + 3), n))
        records.append(
            {"token_path": f"{n}.npy", "text": "a" * (n + 1), "n_tokens": n + 3, "speaker": n % 2}
        )
    (tmp_path / "all.json").write_text(json.dumps(records), encoding="utf-8")
    files = tk.TokenTTSDataset(tmp_path / "all.json", codebook_size=1024)
    store = tk.write_store(tmp_path / "store", files)[[1, 2, 3, 4]]
    expected = tk.SpeechLMDataset(store, prompt_by="speaker", text_size=257, codebook_size=1024)
    (tmp_path / "3.npy").rename(tmp_path / "away")
    data = tk.SpeechLMDataset(Subset(files, [1, 2, 3, 4]), prompt_by="speaker")
    loader = tk.Loader(data, max_frames=99, pack=True)
    (tmp_path / "away").rename(tmp_path / "3.npy")
    assert_all_same(loader, tk.Loader(expected, max_frames=99, pack=True))
    assert data.encode("a").tolist() == [2305, ord("a") + 1, 2306]


@pytest.mark.slow
def test_a_pretrained_models_tokenizer_and_ids(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    table = {"?": 0, "a": 1, "bb": 2, "ccc": 3, "<s>": 4, "</s>": 5}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(table, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def codec(waves):
        return [[[1, 2]] for _ in waves]

    codec.sample_rate = 16_000
    corpus = tone_corpus(tmp_path, 2).with_columns(text=["a bb", "ccc"], speaker="al")
    store = tk.prepare(corpus, mel=None, text=words, codec=codec)
    assert tk.SpeechLMDataset(store).offset == len(table)
    ids = {"offset": 200, "bos": 4, "sep": 150, "eos": 5}
    data = tk.SpeechLMDataset(store, prompt_by="speaker", codebook_size=10, **ids)
    assert data[0]["tokens"].tolist() == [4, 3, 150, 201, 212, 5, 4, 1, 2, 150, 201, 212]
    assert data.encode([1, 2], prompt=store[1]).tolist() == data[0]["tokens"][:-2].tolist()
    assert data.encode("a bb").tolist() == [4, 1, 2, 150]
    with pytest.raises(ValueError, match="Give it to tk.SpeechFormat"):
        tk.SpeechLMDataset(tk.open_store(store.path)).encode("a bb")
    assert data.vocab_size == 220 and data.lengths("tokens").tolist() == [12, 12]


def test_a_dataloader_on_the_loaders_sampler_follows_its_epochs(store):
    data = tk.SpeechLMDataset(store, prompt_by="speaker")
    loader, parts = (tk.Loader(data, max_frames=300, pack=True) for _ in range(2))
    plain = DataLoader(data, batch_sampler=parts.batch_sampler, collate_fn=parts.collate_fn)
    for _ in range(2):
        assert_all_same(plain, loader)
    indices = pickle.loads(pickle.dumps(next(iter(parts.batch_sampler))))  # as a worker gets them
    assert_all_same([parts.collate_fn(data.__getitems__(indices))], islice(loader, 1))


class Tagged(tk.SpeechLMDataset):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        return item | {"tokens": item["tokens"] + 100, "tag": index}


class Wrapper:
    def __init__(self, data):
        self.data, self.lengths = data, data.lengths

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


def test_a_subclass_changes_the_batches_and_a_wrapper_keeps_the_prompts_changing(store):
    data, tagged = (kind(store, prompt_by="speaker") for kind in (tk.SpeechLMDataset, Tagged))
    loaders = [tk.Loader(x, max_frames=300, pack=True) for x in (data, tagged, Wrapper(data))]
    for _ in range(3):
        for plain, changed, wrapped in zip(*map(list, loaders), strict=True):
            assert plain["prompt_id"] == changed["prompt_id"] == wrapped["prompt_id"]
            assert changed["tokens"].equal(plain["tokens"] + 100)
            assert [f"c{tag}" for tag in changed["tag"]] == plain["id"]
    assert [item["prompt_id"] for item in data] == prompts(data, 0)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"max_prompt_frames": 99}, {"prompt_by": None}, {"offset": 30}]
)
def test_a_state_refuses_other_prompts_and_ids(store, change):
    def make(**options):
        data = tk.SpeechLMDataset(store, **{"prompt_by": "speaker"} | options)
        return tk.Loader(data, max_frames=300, pack=True)

    [(name, value)] = change.items()
    with pytest.raises(tk.DataError, match=f"not 90 with .*{name}={value}"):
        make(**change).load_state_dict(make().state_dict())


def test_mistakes_are_named(store):
    def make(**options):
        return tk.SpeechLMDataset(store, **options)

    prompted = make(prompt_by="speaker")
    faults = {
        "no field 'voice'": lambda: make(prompt_by="voice"),
        "needs prompt_by": lambda: make(max_prompt_frames=5),
        "empty": lambda: tk.SpeechLMDataset(store[:0]),
        r"Id 'c0' has code \d+.*codebook_size=2": lambda: make(codebook_size=2)[0],
        r"Id 'c0' has text id \d+.*outside the codes": lambda: make(offset=1)[0],
        "the codes take the ids 20 to 51": lambda: make(eos=30),
        "sep and eos must differ": lambda: make(sep=60, eos=60),
        "Frame 1 has id 21 for codebook 1": lambda: prompted.decode([53, 20, 36, 20, 21]),
        "one sequence at a time": lambda: prompted.decode([[20, 36]]),
        "no tokenizer for": lambda: prompted.encode("Hello"),
        "2 codebooks": lambda: prompted.encode([1], prompt={"tokens": [1], "codes": [[1, 2, 3]]}),
        r"Id 'c\d+': item .*max_frames=30": lambda: tk.Loader(prompted, max_frames=30, pack=True),
        "item of the store": lambda: prompted.encode([1], prompt=prompted[0]),
        "Add them to fields": lambda: next(
            iter(tk.Loader(prompted, batch_size=2, fields="tokens"))
        ).for_transformers(),
        "Split or join": lambda: tk.Loader(ConcatDataset([Subset(prompted, [0])]), batch_size=1),
    }
    for message, fault in faults.items():
        with pytest.raises(ValueError, match=message):
            fault()
    with pytest.raises(TypeError, match="Select from the store"):
        prompted[:5]
