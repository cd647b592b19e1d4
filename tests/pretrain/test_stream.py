import numpy as np
import pytest

from nawah_lib.pretrain.data import ChunkStream, Vocabulary
from nawah_lib.pretrain.fused import gather_labels
from nawah_lib.pretrain.method import mask_tokens
from nawah_lib.pretrain.recipes import FAST, REFERENCE
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.folder import SpecialIds


class Counting:
    """Tokens that say where they are."""

    def __init__(self, count, base=0):
        self.count, self.base = count, base

    def __len__(self):
        return self.count

    def read(self, start, count):
        assert start + count <= self.count
        return self.base + np.arange(start, start + count)


@pytest.mark.parametrize(("share", "english"), [(0.5, 100), (0.8, 25), (0.1, 900), (0.3, 233)])
def test_chunks_follow_the_reference_order(share, english):
    sources = {"ar": Counting(403), "en": Counting(4000, 10_000)}
    stream = ChunkStream(sources, 4, share=share, holdout=7)
    starts = np.array([*range(0, 400, 4), *range(10_000, 10_000 + 4 * english, 4)])
    expected = starts[np.random.default_rng(1234).permutation(100 + english)]
    steps = (len(expected) - 7) // 8
    seen = np.concatenate([stream.step(step, 8) for step in range(steps + 1)])
    assert seen[:, 0].tolist() == [*expected[: steps * 8], *expected[:8]]
    assert (np.diff(seen) == 1).all()
    assert stream.read(stream.held_out)[:, 0].tolist() == expected[-7:].tolist()


def test_one_pass_over_ten_billion_tokens_is_38130_steps():
    stream = ChunkStream({x: Counting(5 * 10**9) for x in ("ar", "en")}, 2048, holdout=2048)
    assert stream.steps_per_pass(128) == 38_130


@pytest.mark.parametrize(
    ("share", "counts"),
    [
        (None, [30, 30, 30]),
        (0.5, [60, 30, 30]),
        (1.0, [100, 0, 0]),
        ({"fr": 1, "ar": 2, "en": 0}, [100, 0, 50]),
    ],
)
def test_the_larger_sides_are_trimmed(share, counts):
    sources = {"ar": Counting(400), "en": Counting(120), "fr": Counting(400)}
    assert list(ChunkStream(sources, 4, share=share).counts.values()) == counts


def test_a_share_for_an_unknown_language_is_refused():
    with pytest.raises(InputError, match="'arr'.*Did you mean 'ar'"):
        ChunkStream({"ar": Counting(40)}, 4, share={"arr": 1})


@pytest.mark.parametrize("rate", [0.3, 0.15])
@pytest.mark.parametrize("specials", [SpecialIds(0, 1, 2, 3, 4), SpecialIds(3, 0, 2, 1, 999)])
def test_masking_rates(rate, specials):
    tokens = np.full((400, 1000), 50)
    tokens[:, :3] = specials.bos, specials.eos, specials.pad
    corrupted, labels = mask_tokens(
        tokens, rate, Vocabulary(1000, specials), np.random.default_rng(0)
    )
    picked = labels != -100
    assert not picked[:, :3].any() and (corrupted[~picked] == tokens[~picked]).all()
    assert (labels[picked] == 50).all()
    assert picked[:, 3:].mean() == pytest.approx(rate, abs=0.003)
    seen = corrupted[picked]
    assert (seen == specials.mask).mean() == pytest.approx(0.8, abs=0.006)
    assert (seen == 50).mean() == pytest.approx(0.1, abs=0.005)
    others = seen[(seen != specials.mask) & (seen != 50)]
    ordinary = set(range(1000)) - set(specials)
    assert set(others) <= ordinary and len(set(others)) > 980


def test_the_reference_schedule():
    steps = 38_130
    assert [REFERENCE.phase_at(s, steps, 2048).mask_rate for s in (0, 33_934, 33_935)] == [
        0.3,
        0.3,
        0.15,
    ]
    assert REFERENCE.rate_at(steps - 1, steps) < 1e-8
    assert [REFERENCE.rate_at(step, 600) for step in (0, 15, 30, 315)] == pytest.approx(
        [0, 0.5, 1, 0.5]
    )


@pytest.mark.parametrize("steps", [1, 2, 7, 1000])
def test_a_fast_run_ends_at_full_length_with_the_full_softmax(steps):
    last = FAST.phase_at(steps - 1, steps, 2048)
    assert (last.pieces, last.sampled) == (1, False)


def test_static_batches_keep_their_shapes_and_their_labels():
    shapes = set()
    for seed in range(20):
        tokens = np.random.default_rng(seed).integers(5, 99, (4, 256))
        corrupted, labels = mask_tokens(tokens, 0.3, Vocabulary(99), np.random.default_rng(seed))
        batch = gather_labels(corrupted, labels, 0.3)
        shapes.add(tuple(tensor.shape for tensor in batch.values()))
        assert batch["labels"][batch["labels"] != -100].tolist() == labels[labels != -100].tolist()
    assert len(shapes) == 1
