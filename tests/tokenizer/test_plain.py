import json
import random
import tracemalloc
from collections import Counter

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer import bpe, sampling
from nawah_lib.tokenizer.dictionary import read_dictionary, spell, unspell, write_dictionary

PARTS = [*"  \n\r\t\u00a0\u2028\x1c/.'sTa1\u200d\u0640", "كَتَبَ", "في", "The", "ll", "😀", "<mask>"]


def awkward_texts(seed, count=300):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randrange(30))) for _ in range(count)]


def pre_tokens(text):
    return [word for word, _ in bpe.pre_tokenizer().pre_tokenize_str(text)]


@pytest.mark.parametrize("normalizer", [None, bpe.arabic_normalizer()])
def test_counting_by_distinct_words_equals_splitting_every_text(monkeypatch, normalizer):
    monkeypatch.setattr(bpe, "_MAX_PENDING", 50)
    texts, counter = awkward_texts(0), bpe.PreTokenCounter(normalizer)
    for text in texts:
        counter.add([text])
    normal = map(normalizer.normalize_str, texts) if normalizer else texts
    assert counter.counts() == Counter(word for text in normal for word in pre_tokens(text))


def test_training_from_counts_equals_training_on_the_text():
    texts = [text for files in sample_corpora().values() for text in list(documents(files))[:40]]
    stock = Tokenizer(models.BPE())
    stock.pre_tokenizer = bpe.pre_tokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>", "<pad>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    stock.train_from_iterator(texts, trainer)
    counter = bpe.PreTokenCounter()
    counter.add(texts)
    ours = bpe.assemble(bpe.plain_merges(counter.counts(), 895))
    assert json.loads(ours.to_str())["model"] == json.loads(stock.to_str())["model"]


@pytest.mark.parametrize("pattern", [r"\S+ \S+|\s", r"\p{L}", "a*"])
def test_another_pattern_is_counted_as_it_splits_whole_texts(pattern):
    texts, counter = awkward_texts(1, 60), bpe.PreTokenCounter(pattern=pattern)
    counter.add(texts)
    splitter = pre_tokenizers.Split(Regex(pattern), "isolated")
    pieces = [piece for text in texts for piece, _ in splitter.pre_tokenize_str(text)]
    assert counter.counts() == Counter(map(spell, pieces))


def test_a_token_is_shown_as_its_text_and_its_stray_bytes():
    assert unspell(spell(" في\n")) == " في\n" and unspell(spell("في")[:3]) == "ف\\xd9"


def sampled_counts(texts, max_words):
    held, rest = sampling.hold_out(iter(texts), 30, seed=0)
    counter = bpe.PreTokenCounter()
    for _, rounds in sampling.equal_words({"a": rest}, max_words):
        counter.add(rounds["a"])
    return held, counter.counts()


@pytest.mark.parametrize("seed", range(6))
def test_reading_long_documents_in_passages_gives_the_same_counts(monkeypatch, seed):
    monkeypatch.setattr(sampling, "_ROUND_WORDS", 50)
    texts = ["".join(awkward_texts(seed + n, 100)) for n in range(1 + seed % 2)]
    texts[0] = "في،Ab.12," * 90 + texts[0]  # Some text has no spaces.
    whole = [sampled_counts(texts, most) for most in (77, 10**6)]
    monkeypatch.setattr(sampling, "_PASSAGE", 60 + seed)
    assert len(list(sampling.passages(texts[0], inside_words=True))) > 20
    assert [sampled_counts(texts, most) for most in (77, 10**6)] == whole


@pytest.mark.parametrize("unit", ["ab cd ef ", "abc,de."])
def test_a_long_line_takes_a_few_times_its_size(monkeypatch, unit):
    monkeypatch.setattr(sampling, "_PASSAGE", 1000)
    monkeypatch.setattr(sampling, "_ROUND_WORDS", 500)
    line = unit * 20_000 + " end"
    tracemalloc.start()
    counts = sampled_counts([line], 10**6)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(line) and max(counts.values()) > 19_000


def test_vowel_marks_stay_with_their_letters():
    assert len(pre_tokens("كَتَبَ الطَّالِبُ الدَّرْسَ")) == 3


@pytest.mark.parametrize("max_words", [1, 57, 10**6])
def test_each_language_gives_the_same_words_from_its_start(monkeypatch, max_words):
    monkeypatch.setattr(sampling, "_ROUND_WORDS", 20)
    corpora = {"a": awkward_texts(1, 60), "b": awkward_texts(2, 40), "c": ["w " * 5000]}
    words = {language: " ".join(texts).split() for language, texts in corpora.items()}
    rounds = list(sampling.equal_words(corpora, max_words))
    expected = min(max_words, *map(len, words.values()))
    assert sum(count for count, _ in rounds) == expected
    for language in corpora:
        given = [word for _, texts in rounds for text in texts[language] for word in text.split()]
        assert given == words[language][:expected]


def test_held_out_documents_and_their_copies_are_not_trained_on():
    corpus = [f"document {n} of words" for n in range(200)] * 3
    held, rest = sampling.hold_out(iter(corpus), 20, seed=0)
    assert len(held) == 5 and list(rest) == [text for text in corpus if text not in held]
    assert held != sampling.hold_out(iter(corpus), 20, seed=1)[0]


def test_the_end_of_a_lone_document_is_held_out():
    text = " ".join(map(str, range(100)))
    held, rest = sampling.hold_out(iter([text]), 1000, seed=0)
    assert held == [" 95 96 97 98 99"] and list(rest) == [text.removesuffix(held[0])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \r\n\r\n"])
def test_a_dictionary_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    counts, path = {"Ġb": 2, "#": 2, '"': 1, "Ġthe": 1234, "12": 7}, tmp_path / "dict.txt"
    write_dictionary(path, counts)
    text = path.read_text(encoding="utf-8")
    assert text == 'Ġthe 1234\n12 7\n# 2\nĠb 2\n" 1\n'
    path.write_bytes(("\n" + text).replace("\n", end).rstrip().encode(encoding))
    assert read_dictionary(path) == counts


@pytest.mark.parametrize(
    "line",
    ["word", "a b 3", "a x", "a 0", "a -1", "a 1.5", "a ²", f"a {'9' * 30}", "في 3", "Ġthe 2"],
)
def test_a_malformed_dictionary_line_is_named(tmp_path, line):
    (tmp_path / "dict.txt").write_text(f"Ġthe 5\n\n{line}\n", encoding="utf-8")
    with pytest.raises(InputError, match="dict.txt, line 3: "):
        read_dictionary(tmp_path / "dict.txt")


def test_an_empty_or_missing_dictionary_is_refused(tmp_path):
    (tmp_path / "dict.txt").write_text("\n")
    for name in ("dict.txt", "missing.txt"):
        with pytest.raises(InputError, match=name):
            read_dictionary(tmp_path / name)
