import json
import random
from collections import Counter
from fractions import Fraction
from itertools import accumulate, pairwise, product

import nbformat
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from nawah_lib.pipeline.project import notebook_path
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.aligned import aligned_merges, pair_scores
from nawah_lib.tokenizer.dictionary import ALPHABET, Words, read_dictionary, spell
from nawah_lib.tokenizer.lexicon import read_lexicon


def plain_trainer(texts, lexicon, alpha, size, inverted):
    """The method as it is defined, weighing every pair afresh at each step."""
    alpha = Fraction(round(100 * alpha), 100)
    ids = {symbol: n for n, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    words = []
    for text, count in texts.items():
        morphs = lexicon.get(text.removeprefix(" "))
        ends = accumulate(len(morph.encode()) for morph in (morphs or [])[:-1])
        cuts = [text.startswith(" ") + end for end in ends]
        words.append((list(spell(text)), count, alpha if morphs else 0, cuts))
    merges = []
    while len(ids) < size:
        totals = Counter()
        for tokens, count, a, cuts in words:
            edges = [0, *accumulate(map(len, tokens))]
            n = len(tokens) - 1
            clash = [any(edges[i] < c < edges[i + 2] for c in cuts) != inverted for i in range(n)]
            k = sum(clash)
            for pair, clashes in zip(pairwise(tokens), clash, strict=True):
                weight = 1 - a + a * Fraction(k - 1, n) if clashes else 1 + a * Fraction(k, n)
                totals[pair] += int(weight * 2**20) * count
        best = min(totals, key=lambda p: (-totals[p], ids[p[0]], ids[p[1]]), default=None)
        if totals[best] < 2**20:
            break
        merges.append(best)
        ids.setdefault("".join(best), len(ids))
        for tokens, *_ in words:
            for at in range(len(tokens)):
                if tuple(tokens[at : at + 2]) == best:
                    tokens[at : at + 2] = ["".join(best)]
    return merges


def random_words(rng, types, longest=9):
    """Few letters, so that runs, repeats and ties abound."""
    letters = rng.choice(["a", "ab", "abc", "aبت", "abcdeé"])
    texts, lexicon = {}, {}
    for _ in range(types):
        word = "".join(rng.choices(letters, k=rng.randint(1, longest)))
        texts[rng.choice(["", " "]) + word] = rng.choice([1, 1, 1, 2, 3, 40])
        if rng.random() < 0.8:
            cuts = [at for at in range(1, len(word)) if rng.random() < 0.3]
            lexicon[word] = [word[a:b] for a, b in pairwise([0, *cuts, len(word)])]
    return texts, lexicon


def vocabulary(merges):
    return [*ALPHABET, *map("".join, merges)]


def spelt(texts):
    return {spell(text): count for text, count in texts.items()}


def bpe_trainer(dictionary, size):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((f"{word} " * n for word, n in dictionary.items()), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return [tuple(pair) for pair in model["merges"]], model["vocab"]


@pytest.mark.parametrize(
    ("name", "alpha"), [("m000", 0), ("m030", 0.3), ("m100", 1), ("mi030", 0.3), ("mi100", 1)]
)
def test_golden_merges(shared, name, alpha):
    golden = shared / "golden" / "mbpe"
    dictionary, lexicon = (
        read_dictionary(golden / "dict.txt"),
        read_lexicon([golden / "lexicon.tsv"]),
    )
    merges = aligned_merges(dictionary, lexicon, alpha, 1024, inverted="i" in name)
    expected = (golden / f"merges_{name}.txt").read_text(encoding="utf-8").splitlines()[1:]
    assert [" ".join(merge) for merge in merges] == expected


@pytest.mark.parametrize("seed", range(40))
def test_merges_follow_the_definition_until_no_pair_is_left(seed):
    rng = random.Random(seed)
    texts, lexicon = random_words(rng, 25)
    alpha, inverted = rng.choice([0.01, 0.29, 0.5, 0.57, 1, 1]), seed % 2 == 1
    expected = plain_trainer(texts, lexicon, alpha, 1000, inverted)
    assert aligned_merges(spelt(texts), lexicon, alpha, 1000, inverted) == expected
    assert aligned_merges(spelt(texts), lexicon, alpha, 260, inverted) == expected[:4]


@pytest.mark.parametrize("seed", range(20))
def test_alpha_zero_is_bpe_trainer(seed):
    rng = random.Random(seed)
    texts, lexicon = random_words(rng, 300, longest=30)
    size = rng.choice([256, 400, 100_000])
    merges = aligned_merges(spelt(texts), lexicon, 0, size, inverted=seed % 2 == 1)
    vocab = {token: place for place, token in enumerate(vocabulary(merges))}
    assert (merges, vocab) == bpe_trainer(spelt(texts), size)


@pytest.mark.parametrize("seed", range(6))
def test_the_best_score_is_that_of_the_next_merge(seed):
    texts, lexicon = random_words(random.Random(seed), 25)
    inverted = seed % 2 == 1
    for step, merge in enumerate(plain_trainer(texts, lexicon, 0.7, 262, inverted)):
        scores = pair_scores(spelt(texts), lexicon, 0.7, inverted, after=step)
        assert scores.most_common(1)[0][0] == merge
    pairs = [pair for word, n in spelt(texts).items() for pair in list(pairwise(word)) * n]
    assert pair_scores(spelt(texts), lexicon, 0) == Counter(pairs)


def test_notebook_07s_score_by_hand_is_the_trainers():
    cells = nbformat.read(notebook_path("07_tables"), as_version=4).cells
    names = {"spell": spell, "accumulate": accumulate, "pairwise": pairwise}
    exec(next(cell.source for cell in cells if "def score_by_hand" in cell.source), names)
    own = names["toy_counts"], names["toy_morphs"]
    arabic = {"كتابها": 3, "بابه": 2}, {"كتابها": ["كتاب", "ها"], "بابه": ["ب", "اب", "ه"]}
    for (counts, morphs), alpha in product([own, arabic], [0, 0.05, 0.5, 1]):
        names |= {"toy_counts": counts, "toy_morphs": morphs}
        pairs = {pair for word in counts for pair in pairwise(spell(word))}
        by_hand = {pair: names["score_by_hand"](pair, alpha) for pair in pairs}
        scores = pair_scores(spelt(counts), morphs, alpha)
        assert by_hand == pytest.approx({pair: scores[pair] for pair in pairs}, abs=1e-4)
        (first,) = aligned_merges(spelt(counts), morphs, alpha, 257)
        assert by_hand[first] == pytest.approx(max(by_hand.values()))


def test_counts_beyond_32_bits_stay_exact():
    texts = {"ab": 2**39, "cd": 2**39 + 1, "ef": 3}
    assert aligned_merges(texts, {}, 0, 300) == [("c", "d"), ("a", "b"), ("e", "f")]


@pytest.mark.parametrize("steered", [False, True])
def test_a_pre_token_of_100_000_bytes_trains(steered):
    word = "".join(random.Random(0).choices("abcdefgh", k=100_000))
    lexicon = {word: [word[at : at + 5] for at in range(0, len(word), 5)]} if steered else {}
    merges = aligned_merges({word: 1}, lexicon, 1, 600)
    assert len(set(vocabulary(merges))) == 600
    assert len(aligned_merges({"a" * 2**17: 1}, {}, 1, 2_000)) == 17


def test_the_alphabet_is_that_of_tokenizers():
    text = "".join(map(chr, [*range(0x800), 0xFFFD, 0x1F600]))
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    assert spell(text) == splitter.pre_tokenize_str(text)[0][0]
    assert sorted(pre_tokenizers.ByteLevel.alphabet()) == ALPHABET
    assert Words.pack({spell(text): 1}).texts() == [text]


@pytest.mark.parametrize(
    ("dictionary", "alpha", "size", "message"),
    [
        ({"ab": 1}, 1.1, 300, "from 0 to 1"),
        ({"ab": 1}, float("nan"), 300, "from 0 to 1"),
        ({"ab": 1}, 0.125, 300, "hundredths"),
        ({"ab": 1}, 0, 255, "256 bytes"),
        ({"a b": 1}, 0, 300, "byte-level alphabet"),
        ({"ab": 0}, 0, 300, "count below 1"),
        ({"ab": 2**41}, 0, 300, "limits"),
    ],
)
def test_what_cannot_be_trained_is_refused(dictionary, alpha, size, message):
    with pytest.raises(InputError, match=message):
        aligned_merges(dictionary, {}, alpha, size)
