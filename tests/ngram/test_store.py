import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from nawah_lib.ngram import HostStore, NGramLayout, load_table_file
from nawah_lib.ngram.files import TABLE_FILES
from nawah_lib.runs.errors import InputError
from tests.ngram.conftest import flip_a_bit

TABLES_FILE, EMA_FILE, OPTIMIZER_FILE = TABLE_FILES
LAYOUT = NGramLayout.build([2], 2, 1, 3, 1)
CANONICAL = torch.arange(9)
GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


def new_store(**options):
    return HostStore(LAYOUT, CANONICAL, **{"beta": 0.95, "ema_decay": 0.9} | options)


def batch(step):
    """Rows from very common to rare, so that steps share some and skip others, and targets."""
    rng = np.random.default_rng(step)
    rows = rng.zipf(1.4, (4, 5, 2)) % LAYOUT.total_rows
    return torch.tensor(rows), torch.tensor(rng.normal(size=(4, 5, 6)), dtype=torch.float32)


def learn(store, found, targets):
    (found.embeddings() - targets.to(store.device)).square().mean().backward()
    store.update(found, lr=0.1)


def trained(steps, store=None):
    store = store or new_store()
    for step in range(store.step, steps):
        rows, targets = batch(step)
        learn(store, store.gather(rows), targets)
    return store


def contents(folder):
    return [(folder / name).read_bytes() for name in TABLE_FILES]


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_sparse_steps_equal_dense_adam_and_a_dense_ema(device):
    dense = torch.zeros(LAYOUT.total_rows, 3, requires_grad=True)
    optimizer, ema = (
        torch.optim.Adam([dense], lr=0.1, betas=(0.0, 0.95), eps=1e-10),
        dense.detach().clone(),
    )
    for step in range(40):
        rows, targets = batch(step)
        optimizer.zero_grad()
        (dense[rows].flatten(-2) - targets).square().mean().backward()
        optimizer.step()
        ema.lerp_(dense.detach(), 0.1)
    store, every = trained(40, new_store(device=device)), torch.arange(LAYOUT.total_rows)
    torch.testing.assert_close(store.read(every), dense.detach())
    torch.testing.assert_close(store.read_ema(every), ema)
    assert 100 < np.count_nonzero(store.last_step) < 1000


def test_a_row_catches_up_after_a_very_long_gap():
    store, rows = new_store(beta=0.999, ema_decay=0.999), torch.tensor([[[5, 6]]])
    learn(store, store.gather(rows), torch.ones(1, 1, 6))
    first, moment = store.tables[5].copy(), store.second_moment[5].copy()
    store.step += 1999
    store.update(store.gather(rows), lr=0.1)
    np.testing.assert_allclose(store.second_moment[5], moment * 0.999**2000, rtol=1e-5)
    np.testing.assert_allclose(store.read_ema(5), first * (1 - 0.999**2001), rtol=1e-5)


def test_each_distinct_row_is_gathered_once():
    rows = batch(0)[0]
    assert sorted(new_store().gather(rows).rows) == rows.unique().tolist() != sorted(rows.flatten())


def test_micro_batches_add_up_to_the_whole_step():
    store, (rows, targets) = new_store(), batch(0)
    found = store.gather(rows)
    for part in (slice(0, 1), slice(1, 4)):
        ((found.embeddings(part) - targets[part]).square().sum() / targets.numel()).backward()
    store.update(found, lr=0.1)
    np.testing.assert_allclose(store.second_moment, trained(1).second_moment, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("wait", [True, False])
def test_fetching_ahead_never_uses_a_stale_row(wait, device):
    store = new_store(device=device)
    queue = [store.prefetch(batch(step)[0]) for step in range(3)]
    for step in range(30):
        queue.append(store.prefetch(batch(step + 3)[0]))
        if wait:  # The fetch then certainly precedes the updates; otherwise it races them
            assert len(queue[-1].rows)
        learn(store, queue.pop(0), batch(step)[1])
    np.testing.assert_allclose(
        store.tables, trained(30).tables, atol=0 if device == "cpu" else 1e-5
    )


def test_a_fetch_from_before_a_load_is_made_again(tmp_path):
    trained(3).save(tmp_path)
    store, rows = trained(5), batch(0)[0]
    early = store.gather(rows)
    store.load(tmp_path)
    assert torch.equal(early.embeddings(), trained(3).read(rows).flatten(-2))


def test_resuming_in_a_mapped_store_gives_the_same_bytes(tmp_path):
    trained(20).save(tmp_path / "whole")
    trained(7).save(tmp_path / "parts")
    resumed = new_store(mapped_dir=tmp_path / "mapped")
    resumed.load(tmp_path / "parts")
    trained(20, resumed).save(tmp_path / "parts")
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")
    assert sorted(path.name for path in (tmp_path / "parts").glob("[!.]*")) == sorted(TABLE_FILES)
    ema, _ = load_table_file(tmp_path / "whole" / EMA_FILE, LAYOUT)
    assert torch.equal(ema, resumed.read_ema(torch.arange(LAYOUT.total_rows)))
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path / "mapped") in maps.read_text()


def test_a_killed_save_leaves_the_old_tables_or_the_new(tmp_path, killed_at_rename):
    steps = []
    for rename in range(100):
        store, folder = trained(2), tmp_path / str(rename) / "tables"
        store.save(folder)
        with killed_at_rename(rename) as kill:
            trained(4, store).save(folder)
        (loaded := new_store()).load(folder)
        assert np.array_equal(loaded.ema_lag, trained(loaded.step).ema_lag)
        steps.append(loaded.step)
        if not kill.happened:
            break
    assert steps == sorted(steps) and steps.count(2) > 1 and steps.count(4) > 1


def test_a_store_replaces_its_own_saves_and_other_tables_only_with_force(tmp_path):
    store, folder = trained(2), tmp_path / "tables"
    store.save(folder)
    trained(3, store).save(tmp_path / "elsewhere")
    trained(4, store).save(folder)
    assert not (tmp_path / "set-aside").exists()
    before = contents(folder)
    with pytest.raises(InputError, match="force"):
        new_store().save(folder)
    new_store().save(folder, force=True)
    assert contents(tmp_path / "set-aside/tables") == before != contents(folder)


def test_a_store_resumes_and_saves_in_a_folder_that_holds_just_the_three_files(tmp_path):
    trained(2).write(folder := tmp_path / "tables")
    with pytest.raises(InputError, match="force"):
        new_store().save(folder)
    (store := new_store()).load(folder)
    trained(4, store).save(folder)
    (loaded := new_store()).load(folder)
    assert loaded.step == 4


def test_mixed_damaged_or_foreign_sets_are_refused(tmp_path):
    trained(2).save(tmp_path / "a")
    trained(3).save(tmp_path / "b")
    with pytest.raises(InputError, match="another tokenizer"):
        HostStore(LAYOUT, torch.zeros(9, dtype=torch.int64)).load(tmp_path / "a")
    with pytest.raises(InputError, match="beta 0.95"):
        new_store(beta=0.9).load(tmp_path / "a")
    shutil.copy(tmp_path / "a" / OPTIMIZER_FILE, tmp_path / "b")
    with pytest.raises(InputError, match="not from one save"):
        new_store().load(tmp_path / "b")
    path = tmp_path / "a" / TABLES_FILE
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(InputError, match="checksum"):
        new_store().load(tmp_path / "a")
    store = new_store()
    store.start_from(tmp_path / "b" / TABLES_FILE)
    assert store.step == 0 and np.array_equal(store.tables, trained(3).tables)


@pytest.mark.parametrize("name", [TABLES_FILE, OPTIMIZER_FILE])
def test_a_flipped_bit_in_any_tensor_is_refused_and_leaves_the_store_as_it_was(tmp_path, name):
    trained(3).save(tmp_path)
    whole, store = (tmp_path / name).read_bytes(), trained(1)
    start = 8 + int.from_bytes(whole[:8], "little")
    for place in np.linspace(start + 200, len(whole) - 1, 12, dtype=int):
        flip_a_bit(tmp_path / name, place)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            store.load(tmp_path)
        flip_a_bit(tmp_path / name, place)
    assert store.step == 1 and np.array_equal(store.tables, trained(1).tables)


def test_a_set_without_checksums_of_its_own_loads_and_is_checked(tmp_path):
    trained(3).write(tmp_path / ".ngram-incoming")  # As a kill left the first release's save
    for path in (tmp_path / ".ngram-incoming").iterdir():
        path.write_bytes(path.read_bytes().replace(b'"data_crc32"', b'"irrelevant"'))
    store = new_store()
    store.load(tmp_path)
    assert np.array_equal(store.second_moment, trained(3).second_moment)
    flip_a_bit(tmp_path / TABLES_FILE)
    with pytest.raises(InputError, match="checksum"):
        load_table_file(tmp_path / TABLES_FILE, LAYOUT)


def test_rows_and_sizes_out_of_range_are_refused():
    with pytest.raises(InputError, match="below"):
        new_store().prefetch([[LAYOUT.total_rows]])
    with pytest.raises(InputError, match="Lower table_rows"):
        HostStore(NGramLayout.build([2], 1, 2**36, 256, 1), CANONICAL)
