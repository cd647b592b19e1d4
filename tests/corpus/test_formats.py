import gzip
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents, records
from nawah_lib.corpus.spans import divide, span_texts, survey
from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError
from tests.corpus.files import (
    COMPRESSORS,
    LONG_TEXTS,
    TEXT_WRITERS,
    TEXTS,
    array,
    jsonl,
    lines,
    parquet,
    random_texts,
    table,
    write,
)

ARABIC = ["ذهب الولد إلى المدرسة", "plain ASCII", "ما اسمك؟ وَالْكِتَابُ"]
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n" + text + "\n \n\n").encode(),
    "no last line end": lambda text: text.removesuffix("\n").encode(),
}


def read(path, **options):
    return list(documents(path, ReadOptions(**options)))


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("suffix", TEXT_WRITERS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, suffix, saved):
    texts = TEXTS if suffix == "txt" else LONG_TEXTS
    data = SAVED_AS[saved](TEXT_WRITERS[suffix](texts))
    assert read(write(tmp_path / f"a.{suffix}", data)) == texts


@pytest.mark.parametrize("packing", COMPRESSORS)
@pytest.mark.parametrize("suffix", [*TEXT_WRITERS, "parquet"])
def test_every_format_in_every_compression(tmp_path, suffix, packing):
    data = parquet(TEXTS) if suffix == "parquet" else TEXT_WRITERS[suffix](TEXTS).encode()
    # Two members, as `cat` and parallel compressors leave them.
    packed = COMPRESSORS[packing](data[:50]) + COMPRESSORS[packing](data[50:])
    assert read(write(tmp_path / f"A.{suffix.upper()}.{packing}", packed)) == TEXTS


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", parquet(LONG_TEXTS, "Text")),
        ("a.jsonl", jsonl(LONG_TEXTS, "TEXT")),
        ("a.jsonl", array(LONG_TEXTS, indent=2)),
        ("a.json", jsonl(LONG_TEXTS)),
        ("a.json", json.dumps(LONG_TEXTS)),
        ("a.json", "\n".join(json.dumps({"text": text}, indent=1) for text in LONG_TEXTS)),
        ("a.jsonl", "\ufeff" + jsonl(LONG_TEXTS[:2]) + "\u200d\n\ufeff" + jsonl(LONG_TEXTS[2:])),
        ("a.jsonl", gzip.compress(jsonl(LONG_TEXTS).encode())),
        ("a.csv", table(LONG_TEXTS, "Text ", ";")),
        ("a.csv", table(LONG_TEXTS, separator="\t")),
        ("a.csv", "Text corpus, first export\n\n" + table(LONG_TEXTS, separator=";") + ";\n;\n"),
        ("a.csv", ",\n\n" * 60 + table(LONG_TEXTS)),
        ("a.csv", "sep=|\n" + table(LONG_TEXTS, separator="|")),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_names_headers_and_separators_as_people_have_them(tmp_path, name, data):
    assert read(write(tmp_path / name, data)) == LONG_TEXTS


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(tmp_path):
    texts = ['"Go," he said', '"An open quotation', "plain", 'and one that closes"', '5" disk']
    rows = "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(write(tmp_path / "a.tsv", "id\ttext\n" + rows)) == texts


def test_in_a_table_of_one_column_a_comma_is_text(tmp_path):
    path = write(tmp_path / "a.csv", 'text\none, two\n"three\nfour"\n')
    assert read(path) == ["one, two", "three\nfour"]


def test_reading_a_long_line_holds_five_copies_at_most(tmp_path):
    path = write(tmp_path / "a.txt", "word " * 4_000_000 + "\nnext\n")
    tracemalloc.start()
    first = next(documents(path, ReadOptions(max_document_mb=100)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(first) == 19_999_999 and peak < 5.5 * len(first)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["a", "b", "c"]), ("block", ["a\nb", "c"]), ("file", ["a\nb\n \n\nc"])],
)
def test_text_units(tmp_path, unit, expected):
    assert (
        read(write(tmp_path / "a.txt", "\r\na\r\nb\r\n \r\n\r\nc\r\n"), text_unit=unit) == expected
    )


def test_folders_and_globs_are_read_in_order_without_their_readme(tmp_path):
    write(tmp_path / "data" / "b" / "1.txt", "third")
    write(tmp_path / "data" / "a2.jsonl", jsonl(["second"]))
    write(tmp_path / "data" / "a1.parquet", parquet(["first"]))
    for name in ("README.md", ".hidden", "_SUCCESS", "dataset_info.json"):
        write(tmp_path / "data" / name, "{}")
    assert read(tmp_path / "data") == ["first", "second", "third"]
    assert read([tmp_path / "data/b", tmp_path / "data/a*"]) == ["third", "first", "second"]


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("suffix", TEXT_WRITERS)
def test_windows_1256_is_refused_by_name_and_read_when_named(tmp_path, suffix, on_error):
    path = write(tmp_path / f"a.{suffix}", TEXT_WRITERS[suffix](ARABIC).encode("cp1256"))
    with pytest.raises(InputError, match=rf"a\.{suffix}, line \d.*encoding"):
        read(path, on_error=on_error)
    assert read(path, encoding="windows-1256", on_error=on_error) == ARABIC


def test_empty_documents_are_left_out_and_counted(tmp_path):
    drops = Counter()
    path = write(tmp_path / "a.jsonl", jsonl(["", "a", None, " \u00a0\n", " b "]))
    assert list(documents(path, drops=drops)) == ["a", " b "]
    assert drops == {"empty": 3}


@pytest.mark.parametrize("suffix", TEXT_WRITERS)
def test_records_that_straddle_chunks_are_whole(tmp_path, suffix):
    # A small limit makes chunks as small, so their edges fall inside characters and CRLFs.
    texts = [*random_texts(300, words=8), *TEXTS * 30]
    path = write(tmp_path / f"a.{suffix}", SAVED_AS["crlf"](TEXT_WRITERS[suffix](texts)))
    assert read(path, max_document_mb=151 / 2**20) == texts


def test_the_fast_json_parser_agrees_with_pythons(tmp_path):
    rng = np.random.default_rng(0)
    alphabet = [*'ab"\\/\n\t\x00 ك\u2028👩', "\\u0041"]
    texts = ["x" + "".join(rng.choice(alphabet, 40)) for _ in range(600)]
    rows = [
        json.dumps({"meta": {"text": 1}, "text": text, "n": [1e400]}, ensure_ascii=n % 2)
        for n, text in enumerate(texts)
    ]
    assert read(write(tmp_path / "a.jsonl", "\n".join(rows))) == texts


@pytest.mark.parametrize("size", [1, 7, 64, 1000])
@pytest.mark.parametrize("saved", ["clean", "bom", "crlf", "cr", "no last line end"])
@pytest.mark.parametrize("suffix", ["jsonl", "txt"])
def test_the_spans_of_a_file_hold_each_document_once(tmp_path, suffix, saved, size):
    texts, options = random_texts(4 if size == 1 else 30), ReadOptions()
    path = write(tmp_path / f"a.{suffix}", SAVED_AS[saved](TEXT_WRITERS[suffix](texts)))
    spans = divide(survey(path, options), options, size)
    assert len(spans) > 1
    assert [text.decode() for span in spans for text in span_texts(span, options)] == texts


@pytest.mark.parametrize(
    ("name", "data", "numbers"),
    [
        ("a.jsonl", "\n" + jsonl(["a", "b\nc"]), [2, 3]),
        ("a.csv", "A title\n" + table(["a", "b\nc"]), [3, 4]),
        ("a.json", '[\n{"id": 0, "text": "a"},\n\n{"id": 1,\n"text": "b\\nc"}]', [2, 4]),
        ("a.parquet", parquet(["a", "b\nc"]), [1, 2]),
    ],
    ids=["jsonl", "csv", "json", "parquet"],
)
def test_records_have_every_field_and_their_line(tmp_path, name, data, numbers):
    found = [
        (one.line, int(one.fields["id"]), one.fields["text"])
        for one in records(write(tmp_path / name, data))
    ]
    assert found == [(numbers[0], 0, "a"), (numbers[1], 1, "b\nc")]


def test_text_lines_numbers_every_line(tmp_path):
    path = write(tmp_path / "a.gz", gzip.compress("كتب\t3\r\n\r\nb \u2028c".encode("utf-16")))
    assert list(text_lines(path)) == [(1, "كتب\t3"), (2, ""), (3, "b \u2028c")]


@pytest.mark.parametrize("named", ["windows-1256", "utf-16", "utf-8"])
@pytest.mark.parametrize("actual", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_encoding_given(tmp_path, actual, named):
    path, options = write(tmp_path / "a.txt", lines(ARABIC).encode(actual)), {"encoding": named}
    spans = divide(survey(path, ReadOptions(**options)), ReadOptions(**options), 9)
    found = [text.decode() for span in spans for text in span_texts(span, ReadOptions(**options))]
    assert found == read(path, **options) == ARABIC


def test_a_file_in_windows_1256_is_divided_like_any_other(tmp_path):
    path = write(tmp_path / "a.jsonl", jsonl(ARABIC * 9).encode("cp1256"))
    options = ReadOptions(encoding="cp1256")
    spans = divide(survey(path, options), options, 100)
    assert len(spans) > 5
    assert [text.decode() for span in spans for text in span_texts(span, options)] == ARABIC * 9


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_with_no_header_is_read_by_the_numbers_of_its_columns(tmp_path, separator):
    texts = [LONG_TEXTS[-1], *LONG_TEXTS, *random_texts(9)]
    body = table(texts, separator=separator).partition("\n")[2]
    assert read(write(tmp_path / "a.csv", body), text_key="2") == texts
    assert read(write(tmp_path / "a.csv", "A title\n\n" + body), text_key="2") == texts
    assert read(write(tmp_path / "a.csv", f"0{separator}1\n{body}"), text_key="1") == texts


def test_two_separators_that_both_fit_are_refused(tmp_path):
    with pytest.raises(InputError, match="a.csv.*text_key"):
        read(write(tmp_path / "a.csv", "one, two;x\nthree, four;y\n"), text_key="1")


def test_file_format_declares_a_folders_files_but_not_its_scripts(tmp_path):
    for name in ("part-0", "part-1.dat", "download.sh"):
        write(tmp_path / name, jsonl([name]))
    with pytest.raises(InputError, match="file_format"):
        read(tmp_path)
    assert read(tmp_path, file_format="jsonl") == ["part-0", "part-1.dat"]


def test_the_encoding_given_is_believed_where_the_bytes_are_utf_8_too(tmp_path):
    path = write(tmp_path / "a.txt", "مرحبا؟\n".encode("cp1256"))
    assert read(path, encoding="windows-1256") == ["مرحبا؟"]


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_needs_its_byte_order(tmp_path, codec):
    path = write(tmp_path / "a.txt", lines(ARABIC).encode(codec))
    with pytest.raises(InputError, match=f"a.txt.*{codec}.*encoding"):
        read(path, encoding="utf-16")
    assert read(path, encoding=codec) == ARABIC


def test_a_files_last_character_is_not_taken_for_a_truncation(tmp_path):
    assert read(write(tmp_path / "a.txt", "one \ufffd")) == ["one \ufffd"]
    with pytest.raises(InputError, match="a.txt, line 2: .*not utf-8.*encoding"):
        read(write(tmp_path / "a.txt", "one\ncafé".encode("latin-1")))


@pytest.mark.parametrize("separator", ",\t")
def test_cells_of_many_lines_need_no_header(tmp_path, separator):
    texts = [f"review {n}" + "\nand more" * 12 for n in range(9)]
    body = table(texts, separator=separator).partition("\n")[2]
    assert read(write(tmp_path / "a.csv", body), text_key="2") == texts
