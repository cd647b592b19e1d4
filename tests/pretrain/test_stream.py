import numpy as np
import pytest

from nawah_lib.pretrain.data import ArrayTokens, ChunkStream, SpreadStream, Vocabulary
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


@pytest.mark.parametrize("chunks", [[], [3], [0, 1, 2, 2, 7, 6], [8, 9, 10, 11], [2, 13, 14, 5]])
def test_any_chunks_are_read_from_their_own_language(chunks):
    stream = ChunkStream({"ar": Counting(43), "en": Counting(40, 1000)}, 4)
    everything = np.append(np.arange(40), 1000 + np.arange(40)).reshape(20, 4)
    assert np.array_equal(stream.read(np.array(chunks, int)), everything[chunks])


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


def numbered_documents(sizes, base):
    """Documents that end in 2, and whose other tokens say which document they are."""
    return ArrayTokens(np.hstack([[*[base + n] * (size - 1), 2] for n, size in enumerate(sizes)]))


@pytest.mark.parametrize(("documents", "longest"), [(900, 6), (150, 60), (40, 3000), (15, 50)])
@pytest.mark.parametrize("seed", range(3))
def test_whole_documents_are_held_out_and_at_most_a_tenth(documents, longest, seed):
    source = numbered_documents(np.random.default_rng(seed).integers(2, longest, documents), 10)
    stream = SpreadStream({"ar": source}, 8, end=2, holdout=1024, seed=seed)
    trained = np.hstack([stream.chunks_of(n, 1) for n in range(stream.steps_per_pass(1))])
    held_out = stream.read(stream.held_out)
    assert len(held_out) == len(set(stream.held_out)) > 0 and not stream.split_documents
    assert set(held_out.ravel()) & set(stream.read(trained).ravel()) <= {2}
    assert len(set(trained)) == len(trained) >= 0.9 * (len(source) // 8)
    owners = {
        (token, one) for row, one in zip(held_out, stream.documents, strict=True) for token in row
    }
    assert len({pair for pair in owners if pair[0] != 2}) == len(set(held_out.ravel()) - {2})


def test_plenty_of_text_gives_each_held_out_chunk_its_own_document():
    stream = SpreadStream({"ar": numbered_documents([80] * 500, 10)}, 8, end=2, holdout=16)
    assert len(set(stream.read(stream.held_out)[:, 0])) == len(set(stream.documents)) == 16


def test_of_one_long_document_the_end_is_held_out():
    stream = SpreadStream({"ar": Counting(400, 10)}, 4, end=2, holdout=64)
    assert stream.held_out.tolist() == [*range(90, 100)] and stream.split_documents == ["ar"]


def test_the_scarce_language_is_repeated_and_the_large_one_is_read_throughout():
    sources = {"ar": Counting(4 * 46, 10), "en": Counting(4 * 438, 1000)}
    stream = SpreadStream(sources, 4, end=2)
    assert stream.shares == {"ar": 0.5, "en": 0.5} and stream.steps_per_pass(8) == 46
    for steps in (5, 46, 138):
        firsts = np.hstack([stream.step(step, 8)[:, 0] for step in range(steps)])
        usage = stream.usage(steps, 8)
        for name, own in [("ar", firsts[firsts < 1000]), ("en", firsts[firsts >= 1000])]:
            times = np.unique(own, return_counts=True)[1]
            assert np.ptp(times) <= 1 and np.ptp(own) > 0.6 * len(sources[name])
            wanted = {"share": 4 * len(times) / len(sources[name]), "times": times.mean()}
            assert usage[name] == pytest.approx(wanted)
    assert usage["en"]["share"] == 1
    said = "100% of the Arabic text 4.0 times, and 42% of the English text."
    assert stream.describe_usage(46, 8).endswith(said)


def test_a_language_with_no_share_is_neither_trained_on_nor_held_out():
    sources = {"ar": numbered_documents([9] * 99, 10), "en": Counting(3)}
    stream = SpreadStream(sources, 4, end=2, holdout=4, share=1.0)
    assert stream.shares == {"ar": 1, "en": 0} and len(stream.held_out) == 4
    with pytest.raises(InputError, match="bins of en"):
        SpreadStream(sources, 4, end=2)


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
