"""The memory in others' code: the original's names, torch.compile, Trainer, plain modules."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

from nawah_lib import ngram
from nawah_lib.ngram import HostStore, NGramLayout, TableCallback, load_memory_model, memory_of
from nawah_lib.runs.errors import InputError

LAYOUT = NGramLayout.build([2, 3], 2, 100, 4, 1)
IDS = torch.randint(5, 300, (16, 10), generator=torch.Generator().manual_seed(0))


def test_the_originals_names(tmp_path):
    assert (ngram.PRIME_STRIDE, ngram.HASH_SEED, ngram.MIX_SHIFT) == (4099, 0x6B696D6F, 29)
    assert ngram.LOAD_CHUNK_ROWS == 2**20
    (store := HostStore(LAYOUT, range(9))).save(tmp_path)
    for name in ("NGRAM_TABLES_FILE", "NGRAM_TABLES_EMA_FILE", "NGRAM_OPTIMIZER_FILE"):
        assert (tmp_path / getattr(ngram, name)).is_file()
    names = ["orders", "heads_per_order", "table_rows", "table_offsets", "multipliers"]
    fields = {name: getattr(LAYOUT, name) for name in [*names, "embedding_dim", "pad_token_id"]}
    assert NGramLayout(**fields | {"orders": [2, 3]}) == store.layout
    for wrong in ({"table_offsets": (0, 1, 2, 3)}, {"orders": (2, 4)}, {"heads_per_order": 1}):
        with pytest.raises(ValueError, match="table_rows"):
            NGramLayout(**fields | wrong)

    LAYOUT.check_metadata(LAYOUT.metadata_tensors(), "mine")
    other = replace(LAYOUT, table_rows=(2, 3, 5, 7), table_offsets=())
    assert other.table_offsets == (0, 2, 5, 10)
    for tensors in (other.metadata_tensors(), {}):
        with pytest.raises(ValueError, match="theirs has another layout"):
            LAYOUT.check_metadata(tensors, "theirs")


def test_row_starts_may_be_a_mask():
    tokens, mask = [5, 6, 7, 1, 8, 9], [False, False, True, False, False, True]
    for starts in (mask, torch.tensor(mask), torch.tensor(mask).view(2, 3).numpy(), [2, 5]):
        assert ngram.document_distance(tokens, 1, starts).tolist() == [0, 1, 0, 0, 1, 0]
    with pytest.raises(ValueError, match="one for each"):
        ngram.document_distance(tokens, 1, mask[1:])


def test_rows_compile_as_one_graph():
    def rows(ids, layout):
        starts = [{}, {"distance": ngram.document_distance(ids, 7)}, {"history": ids[:, :2]}]
        return torch.stack([ngram.ngram_row_indices(ids, layout, **one) for one in starts])

    torch.compiler.reset()
    compiled = torch.compile(rows, fullgraph=True, backend="aot_eager")
    for ids, layout in [(IDS, LAYOUT), (IDS[:3, :7], NGramLayout.build([3], 1, 999, 2, 0))]:
        assert torch.equal(compiled(ids, layout), rows(ids, layout))
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(IDS + 2**16, LAYOUT)


def trainer_of(model, folder, callbacks=(), tokenizer=None, **options):
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "save_steps": 2} | options
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, learning_rate=0.01, **options
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))
    trainer.processing_class = tokenizer and PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    return trainer


def test_under_trainer_the_tables_take_dense_adams_step_whatever_the_accumulation(build, tmp_path):
    oracle = build("llama")
    memory, start = memory_of(oracle), torch.from_numpy(memory_of(oracle).tables.tables).clone()
    dense = start.clone().requires_grad_()
    oracle(IDS, labels=IDS, ngram_embeddings=dense[memory.address(IDS)].flatten(-2)).loss.backward()
    torch.optim.Adam([dense], 5 * 0.01, (0.0, 0.999), eps=1e-10).step()
    assert (dense - start).abs().max() > 0.04
    for parts in (1, 4):
        batch = {"per_device_train_batch_size": 16 // parts, "gradient_accumulation_steps": parts}
        model = build("llama")
        trainer_of(model, tmp_path, [TableCallback()], max_steps=1, **batch).train()
        tables = torch.from_numpy(memory_of(model).tables.tables)
        torch.testing.assert_close(tables, dense.detach(), atol=1e-4, rtol=0)


def test_trainer_saves_and_resumes_the_tables(build, tokenizer, tmp_path):
    whole, resumed = build("llama"), build("llama")
    memory_of(whole).tables = None
    (trainer := trainer_of(whole, tmp_path / "a", [TableCallback()], tokenizer)).train()
    trainer.save_model(tmp_path / "final")
    tables = memory_of(whole).tables.tables
    assert abs(tables).max() > 0
    loaded = load_memory_model(tmp_path / "final")
    torch.testing.assert_close(loaded(IDS).logits, whole.eval()(IDS).logits)

    checkpoint = str(tmp_path / "a/checkpoint-2")
    with pytest.raises(InputError, match="resume_from"):
        trainer_of(resumed, tmp_path / "b", [TableCallback()]).train(checkpoint)
    trainer_of(resumed, tmp_path / "b", [TableCallback(checkpoint)]).train(checkpoint)
    assert (memory_of(resumed).tables.tables == tables).all()

    trainer_of(loaded, tmp_path / "c", [TableCallback()], max_steps=1).train()
    assert 0 < abs(memory_of(loaded).tables.tables - tables).max() < 0.051


@pytest.mark.parametrize("steps", [1, 4])
def test_gradients_that_are_never_applied_are_an_error(build, tmp_path, steps):
    with pytest.raises(InputError, match="TableCallback"):
        trainer_of(build("bert"), tmp_path, max_steps=steps).train()
    frozen = build("bert")
    memory_of(frozen).trains_tables = False
    trainer_of(frozen, tmp_path, [TableCallback()], max_steps=steps).train()
    assert memory_of(frozen).tables.step == 0
    assert (tmp_path / f"checkpoint-{steps}" / ngram.NGRAM_TABLES_FILE).is_file()
    adapted = build("bert")
    memory_of(adapted).requires_grad_(False)  # As under LoRA
    with pytest.raises(InputError, match="TableCallback"):
        trainer_of(adapted, tmp_path, max_steps=steps).train()


def test_a_loop_that_forgets_the_update_is_stopped(build, tmp_path):
    model = build("gpt2")
    memory, optimizer = memory_of(model), torch.optim.SGD(model.parameters(), 0.1)
    lookup = memory.tables.gather(memory.address(IDS))
    model(IDS, labels=IDS, ngram_embeddings=lookup.embeddings()).loss.backward()
    with pytest.raises(InputError, match="never applied"):
        memory.tables.save(tmp_path)
    copy.deepcopy(model)(IDS)  # Gradients may add up for as long as no step is taken.
    optimizer.step()
    with pytest.raises(InputError, match="never applied"):
        model(IDS)


def test_the_manuals_plain_module_learns(tokenizer, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="NGramMemory"):
        ngram.attach_memory(torch.nn.Linear(2, 2), ngram.MemoryConfig(), range(9))
    page = (Path(__file__).parents[2] / "docs/ngram.md").read_text("utf-8")
    (code,) = [one for one in re.findall(r"```python\n(.*?)```", page, re.S) if "nn.Module" in one]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert names["loss"] < 0.5  # The last token alone leaves at least log 2.
    assert abs(names["model"].memory.tables.tables).max() > 0
