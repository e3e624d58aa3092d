import pickle

import pytest

import ttskit as tk
from tests.support import need_model

WORDS = {"!": 0, "[UNK]": 1, "good": 2, "night": 5}


@pytest.fixture(params=["tokenizers", pytest.param("transformers", marks=pytest.mark.slow)])
def model(request):
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel(WORDS, "[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if request.param == "tokenizers":
        return model
    fast = pytest.importorskip("transformers").PreTrainedTokenizerFast
    return fast(tokenizer_object=model, unk_token="[UNK]")


def prepare(texts, text, **options):
    corpus = tk.demo_corpus()[: len(texts)].with_columns(text=texts)
    return tk.prepare(corpus, text=text, mel=None, **options)


def test_a_hugging_face_tokenizer_gives_its_own_ids(model):
    store = prepare(["good night!", "night"], model)
    assert [ids.tolist() for ids in store["tokens"]] == [[2, 5, 0], [5]]
    assert store.tokenizer.encode("good") == [2]
    with pytest.raises(ValueError, match=r"tokenizer\(recipe, g2p="):
        tk.open_store(store.path).tokenizer.encode("good")
    again = pickle.loads(pickle.dumps(tk.tokenizer(store.recipe, g2p=model)))
    assert again.encode("! good") == [0, 2] and again.decode([0, 2]) == "! good"


def test_its_unknown_token_is_named(model):
    with pytest.raises(tk.DataError, match=r"ljspeech_002.*'good day' into '\[UNK\]'"):
        prepare(["good", "good day"], model)


@pytest.mark.slow
def test_whispers_tokenizer_agrees_with_text_dataset(tmp_path):
    folder = need_model("openai/whisper-tiny", "*.json", "*.txt")
    model = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    text = "Grüße, 世界! Cafe\u0301."
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    ids = prepare([text], model)[0]["tokens"].tolist()
    assert ids == model.encode(text, add_special_tokens=False)
    assert tk.tokenizer(model).decode(ids) == text


def test_sentencepiece_gives_its_own_ids(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["good night"] * 5),
        model_prefix=tmp_path / "model",
        model_type="char",
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "model.model"))
    assert prepare(["good tin"], model)[0]["tokens"].tolist() == model.encode("good tin")
    with pytest.raises(tk.DataError, match="'<unk>'"):
        tk.tokenizer(model).encode("good day")


@pytest.mark.parametrize(("blank", "ids"), [(False, [2, 0, 1]), (True, [0, 2, 0, 0, 0, 1, 0])])
def test_id_zero_may_be_the_space(blank, ids):
    store = prepare(["b a"], tk.tokenizer("characters", symbols=" ab", blank=blank))
    assert store[0]["tokens"].tolist() == store.tokenizer.encode("b a") == ids
    assert store.tokenizer.decode([*ids, 0, 0, 0]) == "b a"


def test_a_dict_gives_the_ids_whatever_its_order():
    assert tk.tokenizer("characters", symbols={"b": 7, "_": 0, "a": [2]}).encode("ab") == [2, 7]


@pytest.mark.parametrize("ids", [[1, 2], -1, 0, "1"])
def test_a_symbol_without_one_id_of_its_own_is_named(ids):
    with pytest.raises(ValueError, match="but 'a' has"):
        tk.tokenizer("characters", symbols={"_": 0, "a": ids})
