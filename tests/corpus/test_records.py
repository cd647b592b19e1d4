import json
from collections import Counter

import numpy as np
import pytest

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import choose_field, documents, records
from nawah_lib.corpus.text import text_lines
from nawah_lib.evaluate.rows import read_rows
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.lexicon import read_lexicon
from tests.corpus.files import write, zipped

LEXICON = ("word", "morphs")


def rows(path, *values):
    return write(path, "".join(json.dumps(value) + "\n" for value in values))


def test_a_field_is_found_by_any_case_and_inside_others(tmp_path):
    fields = {"A": {"b.c": {"d": "deep"}}, "x.y": "flat", "x": {"y": "inner"}}
    fields |= {"n": 3, "gap": float("nan"), "one": [7], "many": ["a", None, "b"]}
    [record] = records(rows(tmp_path / "a.jsonl", fields))
    texts = [record.text(key) for key in ("a.b.c.d", "x.y", "n", "gap", "one", "many", "none")]
    assert texts == ["deep", "flat", "3", "", "7", "a\nb", ""]
    assert record.key("none", "a.B.c.d") == "A.b.c.d"
    with pytest.raises(InputError, match="line 1: 'x' must be text"):
        record.text("x")


def test_a_header_is_the_first_line_that_names_any_key_and_may_come_again(tmp_path):
    path = write(tmp_path / "a.csv", "My data\nReview;topic\ngood;1\nReview;topic\nbad;0\n")
    found = list(records(path, keys={"text": ["text", "review"]}))
    key = choose_field(path, found, "text", "", ["text", "review"])
    assert [(record.line, record.text(key)) for record in found] == [(3, "good"), (5, "bad")]
    with pytest.raises(InputError, match="label could be in 'Review' or 'topic'. Set label_key"):
        choose_field(path, found, "label", "", ["label", "review", "topic"])
    with pytest.raises(InputError, match=r"no field 'y'; found \['Review', 'topic'\].*label_key"):
        choose_field(path, found, "label", "y", ["topic"])
    with pytest.raises(InputError, match="Set prompt_key .* or text_key"):
        list(records(path, keys={"prompt": ["prompt"], "text": ["text"]}))


def test_a_table_with_no_header_keeps_words_made_of_quotation_marks(tmp_path):
    rng = np.random.default_rng(0)
    words = sorted({"".join(rng.choice([*'"".a'], rng.integers(1, 5))) for _ in range(300)})
    # Such a word is ambiguous: it is how a spreadsheet quotes the word inside.
    words = [word for word in words if not (len(word) > 2 and word[0] == word[-1] == '"')]
    path = write(tmp_path / "a.txt", "".join(f"{word}\t{word}\t\n" for word in words))
    assert [tuple(r.fields.values()) for r in records(path, columns=LEXICON)] == [
        (word, word) for word in words
    ]
    [record] = records(write(tmp_path / "b.csv", '"a""b"\t"a ""b"\n'), columns=LEXICON)
    assert record.fields == {"word": 'a"b', "morphs": 'a "b'}
    with pytest.raises(InputError, match="c.tsv, line 2: .*word and morphs"):
        list(records(write(tmp_path / "c.tsv", "a\ta\nb b\n"), columns=LEXICON))


@pytest.mark.parametrize("word", ["المدرسة", "café"])
def test_an_error_advises_only_parameters_that_the_caller_has(tmp_path, word):
    path = write(tmp_path / "a.tsv", f"{word}\t{word}\n".encode("cp1256"))

    def message(stream):
        with pytest.raises(InputError, match="line 1: .*as UTF-8") as caught:
            list(stream)
        return str(caught.value).removeprefix(path)

    for without in (records(path, columns=LEXICON), text_lines(path)):
        assert "encoding" not in message(without)
    for having in (records(path, encoding="auto", columns=LEXICON), text_lines(path, "auto")):
        assert "et encoding to" in (said := message(having)) and "on_error" not in said
    [record] = records(path, encoding="cp1256", columns=LEXICON)
    assert record.text("word") == word


def test_half_a_character_is_a_fault_or_is_replaced_aloud(tmp_path, capsys):
    path = rows(tmp_path / "a.jsonl", {"text": "a\ud83d"}, {"text": "b", "other": "\ud83d"})
    assert [record.text("text") for record in records(path)] == ["a\ufffd", "b"]
    assert "line 1: half of a character" in capsys.readouterr().err
    for stream in (documents(path), (r.text("text") for r in records(path, ReadOptions()))):
        with pytest.raises(InputError, match="line 1: .*lone surrogate.*on_error"):
            list(stream)


def test_skipping_counts_the_readers_faults_and_the_callers(tmp_path):
    turns = [{"role": "user", "content": "hi"}]
    path = rows(tmp_path / "a.jsonl", {"m": turns}, {"m": "hi"}, 3, {"m": [{"role": "user"}]})
    drops, found = Counter(), []
    for record in records(path, ReadOptions(on_error="skip"), drops=drops):
        with record.skippable():
            found += [turn.require("content", "content") for turn in record.children("m")]
    assert (found, drops) == (["hi"], {"broken": 2, "missing_text": 1})


def test_plain_text_gives_a_record_for_each_document(tmp_path):
    path = write(tmp_path / "a.txt", "a\nb\n\nc\n")
    found = records(path, ReadOptions(text_unit="block", text_key="body"), plain=True)
    assert [record.fields for record in found] == [{"body": "a\nb"}, {"body": "c"}]


def test_a_tasks_splits_are_not_merged_by_an_archive(tmp_path):
    data = b"text,label\na,1\nb,2\n"
    for name in ("train.csv", "train.txt"):
        path = write(tmp_path / "train.zip", zipped({name: data}))
        assert [row.label for row in read_rows(path)] == ["1", "2"]
    with pytest.raises(InputError, match="task.zip: it holds several files.*Unpack it"):
        read_rows(write(tmp_path / "task.zip", zipped({"train.csv": data, "test.csv": data})))


def test_repeated_names_lose_no_column(tmp_path):
    [record] = records(write(tmp_path / "a.csv", "text,n,n,n.1\na,b,c,d\n"))
    assert record.fields == {"text": "a", "n": "b", "n.2": "c", "n.1": "d"}


def test_a_folder_of_lexicons_may_have_a_readme(tmp_path):
    write(tmp_path / "a.lex", "walked\twalk ed\n"), write(tmp_path / "README.md", "About this\n")
    assert read_lexicon([tmp_path]) == {"walked": ("walk", "ed")}
