import json
import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import pytest

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora, sample_gold, sample_tasks

MARKS = re.compile("[\u064b-\u0652\u0670]")
LETTERS = {"ar": re.compile("[\u0621-\u064a]"), "en": re.compile("[A-Za-z]")}
each_language = pytest.mark.parametrize("language", ["ar", "en"])


def read(paths):
    lines = [line for path in paths for line in Path(path).read_text("utf-8").splitlines()]
    return [json.loads(line) for line in lines]


def passages(language):
    return read(path for path in sample_tasks() if Path(path).name.startswith(language))


def words(text):
    return re.findall(r"\w+", MARKS.sub("", text).lower())


@each_language
def test_every_topic_has_26_training_and_8_test_passages(language):
    counts = Counter((row["topic"], row["split"]) for row in passages(language))
    topics = ("science", "history", "sports", "health", "travel", "economy")
    assert counts == {(t, s): n for t in topics for s, n in [("train", 26), ("test", 8)]}


@each_language
def test_passages_have_50_to_90_words_of_their_language(language):
    for row in passages(language):
        text = row["text"]
        assert 50 <= len(text.split()) <= 90, text
        assert len(LETTERS[language].findall(text)) > 0.95 * sum(map(str.isalpha, text)), text


@each_language
def test_pretraining_gets_the_training_passages_only(language):
    training = [row for row in passages(language) if row["split"] == "train"]
    assert read(sample_corpora()[language]) == training


@each_language
def test_no_two_passages_come_from_one_template(language):
    tokens = [words(row["text"]) for row in passages(language)]
    phrases = [{tuple(t[i : i + 4]) for i in range(len(t) - 3)} for t in tokens]
    assert max(len(a & b) / min(len(a), len(b)) for a, b in combinations(phrases, 2)) < 0.1


def test_some_of_the_arabic_is_vowelled():
    texts = [row["text"] for row in passages("ar")]
    vowelled = [t for t in texts if len(MARKS.findall(t)) > len(LETTERS["ar"].findall(t)) / 2]
    assert 6 <= len(vowelled) < len(texts) / 2


@each_language
def test_gold_morphs_spell_words_of_the_passages(language):
    lines = Path(sample_gold()[language]).read_text("utf-8").splitlines()
    gold = dict(line.split("\t") for line in lines)
    known = {word for row in passages(language) for word in words(row["text"])}
    assert len(gold) == len(lines) >= 150
    assert [word for word, morphs in gold.items() if morphs.replace(" ", "") != word] == []
    assert [word for word in gold if MARKS.sub("", word).lower() not in known] == []


def test_the_sample_says_who_made_it():
    readme = Path(sample_tasks()[0]).with_name("README.md").read_text("utf-8")
    assert "model-written and model-labelled" in readme


def test_the_encoding_of_the_users_files_does_not_garble_the_sample():
    files = sample_corpora()["ar"]
    assert [*documents(files, ReadOptions(encoding="windows-1256"))] == [*documents(files)]
