import copy
import json

import pytest
import torch
from torch.nn import functional

from nawah_lib.ngram import (
    HostStore,
    attach_saved_memory,
    gate_values,
    load_memory_model,
    memory_of,
    ngram_row_indices,
    save_memory_model,
)
from nawah_lib.runs.errors import InputError
from nawah_lib.training.compat import CACHE, enable_checkpointing
from tests.ngram.conftest import flip_a_bit


def some_ids(length=12):
    ids = torch.randint(5, 300, (2, length), generator=torch.Generator().manual_seed(1))
    ids[0, 5] = 1  # A document starts inside the sequence
    return ids


def test_the_layer_follows_its_formula(build):
    memory = memory_of(build("llama"))
    torch.nn.init.normal_(memory.gate_weight)
    hidden, rows = torch.randn(2, 9, 16), torch.randn(2, 9, 16)
    query = functional.rms_norm(hidden, [16], memory.gate_weight)
    gate = torch.sigmoid((query * functional.rms_norm(memory.key(rows), [16])).sum(-1) / 4)
    gated = (gate[..., None] * memory.value(rows)).transpose(1, 2)
    kernel = memory.convolution.permute(2, 1, 0)
    mixed = functional.conv1d(functional.pad(gated, (3, 0)), kernel, groups=16)
    torch.testing.assert_close(memory(hidden, rows), hidden + (gated + mixed).transpose(1, 2))


def test_right_n_grams_are_the_rows_of_the_n_grams_that_start_at_a_token(build):
    memory = memory_of(build("bert", read_right=True))
    ids = some_ids()[1]
    canonical, rows = memory.canonical[ids], memory.address(ids)
    assert torch.equal(rows[:, :4], ngram_row_indices(canonical, memory.layout))
    assert torch.equal(rows[4, 4:6], ngram_row_indices(canonical[4:6], memory.layout)[-1, :2])
    assert torch.equal(rows[4, 6:], ngram_row_indices(canonical[4:7], memory.layout)[-1, 2:])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_no_later_token_changes_a_causal_prediction(build, kind):
    model, ids = build(kind), some_ids()
    logits = model(ids).logits
    for position in range(1, 12):
        for token in (1, 77):
            changed = ids.clone()
            changed[:, position:] = token
            other = model(changed).logits
            assert torch.equal(other[:, :position], logits[:, :position])
            assert not torch.equal(other[:, position], logits[:, position])
    memory_of(model).tables.tables[:] = 0
    assert (model(ids).logits - logits).abs().max() > 0.1
    with pytest.raises(InputError, match="later tokens"):
        build(kind, read_right=True)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"orders": (1,), "kernel_size": 1}, {"orders": (5, 2)}])
def test_serving_from_a_file_gives_the_logits_of_a_full_pass(
    build, tokenizer, tmp_path, kind, options
):
    model, ids = build(kind, **options), some_ids()
    save_memory_model(model, tokenizer, tmp_path / "model")
    served = load_memory_model(tmp_path / "model")
    for sizes in (1, [4, 3, 5]):
        cache, pieces = None, []
        for piece in ids.split(sizes, dim=1):
            output = served(piece, use_cache=True, **{CACHE: cache})
            cache = output[CACHE]
            pieces.append(output.logits)
        torch.testing.assert_close(torch.cat(pieces, 1), model(ids).logits, atol=1e-4, rtol=1e-4)
    cache.crop(-2)
    with pytest.raises(InputError, match="cropped"):
        served(ids[:, :1], **{CACHE: cache})


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_gives_the_same_with_a_cache_and_left_padding(build, beams):
    model, ids = build("llama"), some_ids(6)
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": beams, "do_sample": False}
    cached = model.generate(ids, attention_mask=mask, **options)
    assert torch.equal(cached[:1], model.generate(ids[:1], use_cache=False, **options))
    assert torch.equal(cached[1:, 2:], model.generate(ids[1:, 2:], use_cache=False, **options))


def test_padding_does_not_change_a_masked_model(build):
    model, ids = build("bert", read_right=True), some_ids()
    mask = (torch.arange(12) < 8).expand(2, 12).long()
    padded = model(ids, attention_mask=mask).logits[:, :8]
    torch.testing.assert_close(padded, model(ids[:, :8]).logits, atol=1e-4, rtol=1e-4)


def test_gradients_reach_the_store_and_the_layer_through_the_model(build):
    model, ids = build("llama"), some_ids()
    memory = memory_of(model)
    store = HostStore(memory.layout, memory.canonical)
    memory.use_tables(store)
    losses = []
    for _ in range(5):
        found = store.gather(memory.address(ids))
        loss = model(ids, labels=ids, ngram_embeddings=found.embeddings()).loss
        loss.backward()
        store.update(found, lr=0.05)
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    assert all(parameter.grad.abs().sum() > 0 for parameter in memory.parameters())


def test_gradient_checkpointing_gives_the_same_gradients(build):
    plain, checkpointed, ids = build("llama").train(), build("llama").train(), some_ids()
    enable_checkpointing(checkpointed)
    for model in (plain, checkpointed):
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(*(memory_of(one).convolution.grad for one in (plain, checkpointed)))


def test_a_model_saves_and_loads_with_one_call(build, tokenizer, tmp_path):
    from transformers import AutoModel

    model, ids, folder = build("bert", read_right=True, orders=(3, 2)), some_ids(), tmp_path / "a"
    memory_of(model).tables.ema_lag[:] = 1
    save_memory_model(model, tokenizer, folder)
    loaded = load_memory_model(folder)
    save_memory_model(loaded, tokenizer, tmp_path / "b")
    for same in (loaded, copy.deepcopy(loaded), load_memory_model(tmp_path / "b", in_memory=True)):
        assert torch.equal(same(ids).logits, model(ids).logits)
    assert not torch.equal(load_memory_model(folder, ema=True)(ids).logits, model(ids).logits)
    encoder = AutoModel.from_pretrained(folder)
    attach_saved_memory(encoder, folder)
    assert torch.equal(encoder(ids).last_hidden_state, model.bert(ids).last_hidden_state)
    gates = gate_values(loaded, ids)
    assert gates.shape == ids.shape and 0 < gates.min() < gates.max() < 1


def test_the_memory_runs_under_a_head_that_calls_the_decoder_directly(build):
    model, ids = build("opt"), torch.arange(5, 15)[None]
    before = model(ids).logits
    memory_of(model).tables.tables[:] = 0
    assert not torch.allclose(model(ids).logits, before)
    options = {"max_new_tokens": 3, "num_beams": 2}
    assert model.generate(ids, **options).equal(model.generate(ids, use_cache=False, **options))


def test_save_pretrained_keeps_the_tables(build, tokenizer, tmp_path):
    model, ids = build("llama"), torch.arange(5, 15)[None]
    logits = model(ids).logits
    for name in ("trained", "trained", "loaded"):
        model.save_pretrained(tmp_path / name)
        tokenizer.save(str(tmp_path / name / "tokenizer.json"))
        model = load_memory_model(tmp_path / name)
        torch.testing.assert_close(model(ids).logits, logits)
    memory_of(build("llama")).tables.load(tmp_path / "trained")  # Still one whole set


def test_a_foreign_folder_tokenizer_or_version_is_refused(build, tokenizer, tmp_path):
    model, folder = build("bert"), tmp_path / "model"
    save_memory_model(model, tokenizer, folder)
    with pytest.raises(InputError, match="below"):
        model(torch.tensor([[60000]]))
    record = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = record["model"]["vocab"]
    vocabulary["A"], vocabulary["!"] = vocabulary["!"], vocabulary["A"]
    (folder / "tokenizer.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="another tokenizer"):
        load_memory_model(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"ngram_format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        load_memory_model(folder)


@pytest.mark.parametrize("options", [{}, {"in_memory": True}, {"ema": True}])
def test_damaged_tables_are_refused_unless_the_check_is_skipped(
    build, tokenizer, tmp_path, options
):
    save_memory_model(build("bert"), tokenizer, tmp_path)
    flip_a_bit(tmp_path / f"ngram_tables{'_ema' * ('ema' in options)}.safetensors")
    with pytest.raises(InputError, match="ngram_tables.*damaged"):
        load_memory_model(tmp_path, **options)
    assert load_memory_model(tmp_path, verify=False, **options)(some_ids()).logits.isfinite().all()


def test_a_saved_model_is_replaced_only_with_force_and_is_never_lost(
    build, tokenizer, tmp_path, full_disk
):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}

    folder, other = tmp_path / "model", build("bert", kernel_size=2)
    save_memory_model(build("bert"), tokenizer, folder)
    before = files(folder)
    with pytest.raises(InputError, match="force"):
        save_memory_model(other, tokenizer, folder)
    with pytest.raises(InputError, match=tmp_path.name):  # It holds more than a model.
        save_memory_model(other, tokenizer, tmp_path, force=True)
    for size in (4000, 200_000):  # In the weights, and in the tables
        with full_disk(size), pytest.raises(InputError, match="Free some space"):
            save_memory_model(other, tokenizer, folder, force=True)
    assert files(folder) == before
    save_memory_model(other, tokenizer, folder, force=True)
    assert memory_of(load_memory_model(folder)).config.kernel_size == 2
    assert files(tmp_path / "set-aside/model") == before
