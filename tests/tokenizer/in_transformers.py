"""What other people's code expects of a byte-level tokenizer. It imports nothing of ours.

As a script it checks the folders that it is given, with whichever transformers is on the path.
"""

import sys
from pathlib import Path

import transformers
from tokenizers import Tokenizer
from transformers import AutoTokenizer

WORDS = ["The", "ship's", "crew,", "1234567", "qzxv", "كَتَبَ", "الطالب", "درسه؟", "(JupyterLab)"]
TEXT = " ".join(WORDS)


def check(plain, spaced):
    """`spaced` is the same tokenizer with a prefix space."""
    split = spaced(WORDS, is_split_into_words=True, return_offsets_mapping=True)
    assert split.input_ids == spaced(TEXT).input_ids == plain(f" {TEXT}").input_ids
    assert spaced(f" {TEXT}").input_ids == split.input_ids
    assert spaced.decode(split.input_ids, skip_special_tokens=True) == f" {TEXT}"
    for place, word in enumerate(WORDS):
        start, end = split.word_to_tokens(place)
        assert (split.offset_mapping[start][0], split.offset_mapping[end - 1][1]) == (0, len(word))
    for tokenizer in (plain, spaced):
        offsets = tokenizer(TEXT, return_offsets_mapping=True).offset_mapping
        covered = {at for start, end in offsets for at in range(start, end)}
        assert covered == {at for at, letter in enumerate(TEXT) if letter != " "}
        pair = tokenizer("Who?", TEXT, return_offsets_mapping=True)
        assert pair.offset_mapping[pair.char_to_token(4, sequence_index=1)][0] == 4


def check_folder(folder):
    plain = AutoTokenizer.from_pretrained(folder)
    assert plain(TEXT).input_ids == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids
    assert plain.decode(plain(TEXT).input_ids, skip_special_tokens=True) == TEXT
    assert (plain.pad_token_id, plain.mask_token_id) == (3, 4)
    for options in ({}, {"add_prefix_space": True}):
        check(plain, AutoTokenizer.from_pretrained(folder, subfolder="prefix_space", **options))


def check_standard(folder):
    """A tokenizer with the standard normal form needs no twin and no flag."""
    for options in ({}, {"add_prefix_space": True}):
        auto = AutoTokenizer.from_pretrained(folder, **options)
        ids = auto(TEXT).input_ids
        assert ids == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(TEXT).ids
        assert ids == auto(f"\u200f {TEXT}\u00a0\n").input_ids
        assert ids[1:-1] == [one for word in WORDS for one in auto(word).input_ids[1:-1]]
        split = auto(WORDS, is_split_into_words=True, return_offsets_mapping=True)
        assert split.input_ids == ids
        assert auto.decode(ids, skip_special_tokens=True) == TEXT.replace("\u064e", "")
        for place in range(len(WORDS)):
            assert split.offset_mapping[split.word_to_tokens(place).start][0] == 0
        for text in ["the sea", "  the sea", "a the sea"]:
            spans = auto(text, return_offsets_mapping=True).offset_mapping
            assert "".join(text[start:end] for start, end in spans) == text.replace(" ", "")
        for text in ["{} sea", " {}", "It is {}.", "({}) a", "1{}2", "{} {}", "في {}، ثم"]:
            whole = auto(text.format("the", "the")).input_ids
            word = auto.convert_tokens_to_ids(["the", "Ġthe"])
            assert auto(text.format("<mask>", "<mask>")).input_ids == [
                4 if one in word else one for one in whole
            ], text


def check_roberta(folder):
    check(*(AutoTokenizer.from_pretrained(folder, add_prefix_space=on) for on in (False, True)))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        if "Prepend" in (path / "tokenizer.json").read_text(encoding="utf-8")[:5000]:
            check_standard(path)
        else:
            (check_folder if (path / "prefix_space").is_dir() else check_roberta)(path)
    print(transformers.__version__)
