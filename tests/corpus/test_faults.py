import gzip
import io
import tarfile
import tracemalloc
from collections import Counter

import pytest

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import check_corpora, documents
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from tests.corpus.files import COMPRESSORS, TEXT_WRITERS, jsonl, parquet, random_texts, write

GOOD = random_texts(400)
BAD_LINES = {
    "cut short": (b'{"text": "abc', "broken", "not valid JSON"),
    "two objects": (b'{"text": "a"}{"text": "b"}', "broken", "not valid JSON"),
    "not text": (b'{"text": 12}', "broken", "must be text"),
    "not an object": (b"[1]", "broken", "must be text"),
    "deep": (b"[" * 5000, "broken", "nested too deeply"),
    "no key": (b'{"body": "a"}', "missing_text", "no field 'text'; found \\['body'\\]"),
    "high surrogate": (rb'{"text": "a\ud83d b"}', "bad_encoding", "lone surrogate"),
    "low surrogate": (rb'{"text": "a\udc00"}', "bad_encoding", "lone surrogate"),
    "control byte": (b'{"text": "a\x01"}', "broken", "control byte"),
}


def skipping(path, **options):
    drops = Counter()
    return list(documents(path, ReadOptions(on_error="skip", **options), drops)), drops


@pytest.mark.parametrize("fault", BAD_LINES)
def test_a_broken_line_is_named_or_skipped_and_counted(tmp_path, fault):
    line, reason, words = BAD_LINES[fault]
    data = jsonl(GOOD[:300]).encode() + line + b"\n" + jsonl(GOOD[300:]).encode()
    path = write(tmp_path / "a.jsonl", data)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 301: .*{words}.*on_error"):
        list(documents(path))
    assert skipping(path) == (GOOD, {reason: 1})


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n3,z\n"),
        ("a.csv", "id,text\n1,a\n2\n3,z\n"),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,z\n'),
        ("a.csv", 'id,text\n1,a\n2,"never closed\n3,"z"\n'),
        ("a.json", '[\n{"text": "a"},\n12,\n{"text": "z"}]'),
    ],
)
def test_a_broken_row_costs_only_itself(tmp_path, name, data):
    path = write(tmp_path / name, data)
    with pytest.raises(InputError, match=f"{name}, line 3: "):
        list(documents(path))
    assert skipping(path) == (["a", "z"], {"broken": 1})


@pytest.mark.parametrize("packing", COMPRESSORS)
@pytest.mark.parametrize("suffix", TEXT_WRITERS)
def test_a_truncated_archive_is_named_or_gives_what_it_holds(tmp_path, suffix, packing):
    data = TEXT_WRITERS[suffix](GOOD).encode()
    half = len(data) // 2
    packed = COMPRESSORS[packing](data[:half]) + COMPRESSORS[packing](data[half:])[:-200]
    path = write(tmp_path / f"a.{suffix}.{packing}", packed)
    texts, drops = skipping([path, write(tmp_path / "b.txt", "next file")])
    assert 150 < len(texts) < 400
    assert (texts, drops) == ([*GOOD[: len(texts) - 1], "next file"], {"cut_file": 1})
    with pytest.raises(InputError, match=f"{packing}.*: the file is truncated"):
        list(documents(path))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", parquet(GOOD)[:-20]),
        ("a.parquet", b"not a table"),
        ("a.json", '[{"text": "a"}, {"text": "b'),
        ("a.json", '[{"text": "a"},'),
        ("a.txt", "abc".encode("utf-16")[:-1]),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_truncated_file_is_refused(tmp_path, name, data):
    with pytest.raises(InputError, match=f"{name}.*(truncated|UTF-16)"):
        list(documents(write(tmp_path / name, data)))


@pytest.mark.parametrize("on_error", ["fail", "skip"])
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_wrong_text_key_is_an_error_even_when_skipping(tmp_path, suffix, on_error):
    path = write(tmp_path / f"a.{suffix}", TEXT_WRITERS.get(suffix, parquet)(GOOD, "content"))
    with pytest.raises(InputError, match=r"no field 'text'; found \['id', 'content'\].*text_key"):
        check_corpora({"ar": path}, ReadOptions(on_error=on_error))
    assert list(documents(path, ReadOptions(text_key="content"))) == GOOD


def test_a_missing_or_empty_corpus_is_refused(tmp_path):
    (tmp_path / "folder").mkdir()
    for pattern, words in [
        (tmp_path / "no*.jsonl", "no such file"),
        (tmp_path / "folder", "holds no file"),
        (write(tmp_path / "a.jsonl", ""), "is empty"),
        (write(tmp_path / "a.parquet", ""), "is empty"),
        (write(tmp_path / "a.csv", "id,text\n"), "is empty"),
        (write(tmp_path / "b.jsonl", jsonl(["", " "])), "is empty.*2 empty"),
    ]:
        with pytest.raises(InputError, match=f"{tmp_path}.*{words}"):
            check_corpora({"ar": pattern}, ReadOptions())


def test_files_that_are_not_text_are_refused(tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(write(tmp_path / "a.txt", "text"), "a.txt")
    for name, data, words in [
        ("a.gz", packed.getvalue(), "file_format"),
        ("a.csv", b"PK\x03\x04" + bytes(40), "windows-1256"),
        ("a.bin", bytes(range(20)) * 50, "file_format"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        with pytest.raises(InputError, match=words):
            list(documents(write(tmp_path / name, data)))


@pytest.mark.parametrize(
    ("suffix", "filling", "options"),
    [
        ("jsonl", "word ", {}),
        ("json", "word ", {}),
        ("csv", "word ", {}),
        ("csv", "word " * 200 + "\n", {}),
        ("txt", "word ", {}),
        ("txt", "word " * 200 + "\n", {"text_unit": "block"}),
    ],
    ids=["jsonl", "json", "csv", "csv lines", "line", "block"],
)
def test_too_large_a_document_is_refused_without_being_held(tmp_path, suffix, filling, options):
    tail = "" if suffix == "txt" and not options else "\nits last line\n"
    texts = ["a\n", filling * (16_000_000 // len(filling) - 1) + "end" + tail, "z"]
    data = gzip.compress(TEXT_WRITERS[suffix](texts).encode(), 1)
    path = write(tmp_path / f"a.{suffix}.gz", data)
    tracemalloc.start()
    with pytest.raises(InputError, match="line [1-4]: .*limit of 0.25 MiB.*max_document_mb"):
        list(documents(path, ReadOptions(max_document_mb=0.25, **options)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found, drops = skipping(path, max_document_mb=0.25, **options)
    assert ([text.strip() for text in found], drops) == (["a", "z"], {"too_large": 1})
    assert peak < 8_000_000


@pytest.mark.parametrize("rows", [1, 3, 1000])
def test_too_large_a_row_of_parquet(tmp_path, rows):
    path = write(tmp_path / "a.parquet", parquet(["a", "x" * 100_000, *GOOD], rows=rows))
    with pytest.raises(InputError, match="a.parquet, row.*max_document_mb"):
        list(documents(path, ReadOptions(max_document_mb=0.01)))
    assert skipping(path, max_document_mb=0.01) == (["a", *GOOD], {"too_large": 1})


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"corpora": {"../ar": "a"}}, "cannot name a file"),
        ({"corpora": {"ar": "a", "AR": "b"}}, "clash"),
        ({"corpora": {"manifest": "a"}}, "clash"),
        ({"corpora": {False: "a"}}, "in quotes"),
        ({"corpora": {"ar": []}}, "names no file"),
        ({"corpora": "ar.jsonl"}, "must map each language"),
        ({"encoding": "arabic-ish"}, "not an encoding"),
        ({"on_error": "ignore"}, "on_error.*'fail' or 'skip'"),
        ({"max_tokens": 1}, "at least 2"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, words):
    with pytest.raises(InputError, match=words):
        BinsSettings(**values)


def test_a_json_array_is_kept_up_to_its_first_syntax_error(tmp_path):
    path = write(tmp_path / "a.json", '[\n{"text": "a"},\n{"text": b},\n{"text": "the rest"}]')
    with pytest.raises(InputError, match="a.json, line 3: .*on_error.*the rest of this file"):
        list(documents(path))
    assert skipping(path) == (["a"], {"cut_file": 1})
