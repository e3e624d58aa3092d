"""Packed batches, and what a real language model makes of them."""

import pickle
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import ttskit as tk
from tests import training
from tests.toys import assert_all_same, assert_same, make_items, make_speech

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("stored", [False, True])
def test_a_packed_batch_is_its_items_end_to_end(tmp_path, stored):
    items = [item | {"voice": np.ones(5, "f4")} for item in make_items(60, bands=300)]
    data, seen = tk.write_store(tmp_path, items) if stored else items, []
    for batch in tk.Loader(data, max_frames=400, max_tokens=150, pack=True):
        chosen = [items[int(name[1:])] for name in batch["id"]]
        seen += batch["id"]
        assert batch["mel"].shape[1] <= 400 and batch["tokens"].shape[1] <= 150
        assert batch["voice"].shape == (len(chosen), 5)
        for name in ("tokens", "mel", "pitch", "codes"):
            lengths = [len(item[name]) for item in chosen]
            assert np.array_equal(batch[name], [np.concatenate([item[name] for item in chosen])])
            assert batch[f"{name}_lengths"].tolist() == lengths
            assert batch[f"{name}_offsets"].tolist() == [0, *np.cumsum(lengths)]
    assert sorted(seen) == sorted(item["id"] for item in items)


def test_positions_start_again_with_each_item():
    batch = tk.collate([{"tokens": x} for x in ([7, 8, 9], [], [5], [1, 2])], pack=True)
    for each in batch, tk.Batch(dict(batch)), pickle.loads(pickle.dumps(batch.to("cpu"))):
        assert each.positions("tokens").tolist() == [[1, 2, 3, 1, 1, 2]]
        assert each.stop_targets().tolist() == [[0, 0, 1, 1, 0, 1]]
        assert each.mask("tokens").tolist() == [[True] * 6]
    assert "4 items" in batch._repr_html_() and ">0.0%" in batch._repr_html_()


def test_an_item_that_grows_may_not_burst_the_cap():
    items = [{"tokens": [1] * 5}, {"tokens": [1] * 5}]
    loader = tk.Loader(items, max_frames=10, pack=True)
    items[1]["tokens"] = [1] * 6
    with pytest.raises(tk.DataError, match="Item 1 has 6 steps.*planned with 5"):
        list(loader)


@pytest.mark.slow
def test_text_is_packed_as_transformers_own_collator_would(tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "text.txt").write_text("Hi\nHello there\nHo ho", encoding="utf-8")
    data = tk.TextDataset(tmp_path / "text.txt", "bytes")
    [batch] = tk.Loader(data, max_tokens=21, pack=True, shuffle=False)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected, ours = collator([{"input_ids": x["tokens"]} for x in data]), batch.for_transformers()
    expected["labels"][0, [3, 15]] = 0  # each line's end, which their inputs would have to hold
    assert_same({key: ours[key] for key in expected}, expected)


@pytest.fixture
def data(tmp_path):
    return tk.SpeechLMDataset(make_speech(tmp_path / "store", 12), prompt_by="speaker")


def make_llama(data, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=data.vocab_size, hidden_size=48, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=2, eos_token_id=data.eos, **options,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_an_item_has_the_same_loss_packed_padded_and_alone(data, attention):
    model = make_llama(data, initializer_range=0.2, attn_implementation=attention)
    alone, counts = [], []
    for item in data:  # the whole sequence, as transformers' own documentation passes it
        ids = torch.tensor([[*item["tokens"], data.eos]])
        alone.append(model(ids, labels=torch.tensor([[-100, *item["targets"]]])).loss.item())
        counts.append((item["targets"] != -100).sum())

    def losses(batch, **changes):
        inputs = batch.for_transformers() | changes
        output, real = model(**inputs), batch.mask("tokens")
        steps = cross_entropy(output.logits[real], inputs["shift_labels"][real], reduction="none")
        sums = [part.sum() for part in steps.split(batch["tokens_lengths"].tolist())]
        return np.divide(sums, counts), output.loss.item()

    for pack in (False, True):
        [batch] = tk.Loader(data, batch_size=12, shuffle=False, pack=pack)
        each, mean = losses(batch)
        np.testing.assert_allclose(each, alone, rtol=0, atol=1e-4)
        assert mean == pytest.approx(np.average(alone, weights=counts), abs=1e-4)
    unbroken = torch.arange(batch["tokens"].shape[1])[None]
    assert np.abs(losses(batch, position_ids=unbroken)[0] - alone).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [False, True])
def test_transformers_trainer_trains_and_resumes_with_each_epochs_prompts(data, tmp_path, prefetch):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    def make_loader():
        loader = tk.Loader(
            data, max_frames=120, pack=True, transform=lambda b, _: b.for_transformers()
        )
        return tk.Prefetcher(loader, device="cpu") if prefetch else loader

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.train_dataset

        def compute_loss(self, model, inputs, **options):
            seen.append(inputs)
            return super().compute_loss(model, inputs, **options)

    loader, weights = make_loader(), []
    expected, stop = [batch for _ in range(3) for batch in loader], len(loader) + 1
    arguments = transformers.TrainingArguments(
        tmp_path, num_train_epochs=3, learning_rate=0.01, save_steps=stop,
        logging_steps=len(loader), use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    for done in (0, stop):
        seen, trainer = [], Trainer(make_llama(data), arguments, train_dataset=make_loader())
        trainer.train(resume_from_checkpoint=done and str(tmp_path / f"checkpoint-{done}") or None)
        assert_all_same(seen, expected[done:])
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"] - 0.2


@pytest.mark.slow
def test_lightning_resumes_with_each_epochs_prompts(data, tmp_path):
    pytest.importorskip("lightning")
    training.write_data(tmp_path / "run")
    loader, seen = tk.Loader(data, max_frames=120, pack=True), []
    for stop in (len(loader) + 1, None):
        run = training.Run(tmp_path / "run", "packed", False, stop)
        run.train, run.val = tk.Loader(data, max_frames=120, pack=True), None

        def loss(model, batch, run=run):
            run.seen["train"].append(batch)
            return model(torch.ones(4)).sum()

        run.loss = loss
        with suppress(training.Stop):
            training.with_lightning(run, limit_val_batches=0)
        seen += run.seen["train"]
    assert_all_same(seen, [batch for _ in range(training.EPOCHS) for batch in loader])


@pytest.mark.slow
def test_an_overfitted_model_generates_its_clips_codes(tmp_path):
    store = make_speech(tmp_path, 4, speakers=2)
    data = tk.SpeechLMDataset(store, prompt_by="speaker")
    model, loader = make_llama(data), tk.Loader(data, max_frames=400, pack=True, workers=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    while loader.epoch < 120:
        for batch in loader:
            optimizer.zero_grad()
            model(**batch.for_transformers()).loss.backward()
            optimizer.step()
    for index, item in enumerate(store):
        start = torch.tensor(data.encode(item["tokens"], prompt=store[(index + 2) % 4]))
        [ids] = model.eval().generate(start[None], max_new_tokens=40, pad_token_id=data.eos)
        assert ids[-1] == data.eos and np.array_equal(data.decode(ids), item["codes"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2", "mixtral", "bloom", "mamba", "lfm2"])
@torch.no_grad()
def test_a_model_is_refused_exactly_if_packing_changes_its_loss(data, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": data.vocab_size}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"intermediate_size": 64} if kind != "mamba" else {}
    sizes |= {"full_attn_idxs": [1]} if kind == "lfm2" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    packed, padded = (tk.collate([data[0], data[1], data[2]], pack=pack) for pack in (True, False))
    right = model(**padded.for_transformers(model)).loss.item()
    same = model(**packed.for_transformers()).loss.item() == pytest.approx(right, abs=2e-5)
    assert same == (kind not in ("bloom", "mamba", "lfm2"))
    state = torch.get_rng_state()
    with nullcontext() if same else pytest.raises(tk.DataError, match="see each other"):
        packed.for_transformers(model.train())
    assert all(module.training for module in model.modules()) and state.equal(torch.get_rng_state())
