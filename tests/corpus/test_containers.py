"""Archives, Arrow, WET and WikiExtractor's output; nested keys; binary data; the limits."""

import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from nawah_lib.corpus import streams
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents, records
from nawah_lib.corpus.spans import divide, estimate_text_size, span_texts, survey
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from tests.corpus.files import (
    COMPRESSORS,
    CONTAINERS,
    LONG_TEXTS,
    TEXT_WRITERS,
    arrow,
    jsonl,
    parquet,
    random_texts,
    table,
    tarred,
    wet,
    wiki,
    write,
    zipped,
)

GOOD = random_texts(300)


def read(path, **options):
    return list(documents(path, ReadOptions(**options)))


def skipping(path, **options):
    drops = Counter()
    return list(documents(path, ReadOptions(on_error="skip", **options), drops)), drops


@pytest.mark.parametrize("packing", [None, "bz2"])
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_documents(tmp_path, name, packing):
    data = CONTAINERS[name](LONG_TEXTS)
    if packing and not name.endswith("gz"):
        name, data = f"{name}.{packing}", COMPRESSORS[packing](data)
    path = write(tmp_path / name, data)
    assert read(path) == [record.text("text") for record in records(path)] == LONG_TEXTS


def test_both_of_wikiextractors_forms_agree(tmp_path):
    texts = ["a < b & <doc> c\n\nHistory.\nmore", "", "Topic 2"]  # The second is a redirect.
    as_json = "".join(json.dumps({"id": "1", "title": "T", "text": t}) + "\n" for t in texts)
    for data in (wiki(texts), wiki(texts).replace(b"0\n", b"0 \r\n"), as_json):
        assert skipping(write(tmp_path / "AA" / "wiki_00", data)) == (texts[::2], {"empty": 1})
    assert len(read(write(tmp_path / "a.txt", wiki(["a"])), file_format="text")) == 4


def test_a_broken_article_is_counted(tmp_path):
    data = wiki(["a"]) + wiki(["b"])[:-7] + wiki(["c", "x" * 2000, "z"])
    found = skipping(write(tmp_path / "wiki_00", data), max_document_mb=0.001)
    assert found == (["a", "z"], {"broken": 1, "too_large": 1})


def test_wet_is_read_as_the_crawl_packs_it_and_warc_is_refused(tmp_path):
    assert read(write(tmp_path / "a.warc.wet.gz", wet(GOOD, packed=True))) == GOOD
    with pytest.raises(InputError, match="record 2: it is a 'resource'.*WET files"):
        skipping(write(tmp_path / "a.warc", wet(["<html>"], kind="resource")))
    path = write(tmp_path / "a.wet", wet(["a", "x" * 2000, "z"]))
    assert skipping(path, max_document_mb=0.001) == (["a", "z"], {"too_large": 1})


@pytest.mark.parametrize("name", CONTAINERS)
def test_no_truncation_inside_a_record_passes_in_silence(tmp_path, name):
    texts = GOOD[:12]
    data = CONTAINERS[name](texts)
    cuts = [*np.random.default_rng(0).integers(80, len(data), 40), *range(512, len(data), 512)]
    for cut in cuts:
        drops, found = Counter(), []
        path = write(tmp_path / name, data[:cut])
        found = list(
            documents([path, write(tmp_path / "b.txt", "end")], ReadOptions(on_error="skip"), drops)
        )[:-1]
        assert found == texts[: len(found)]
        # Records that stand alone can be cut between two of them, and nothing can tell.
        between = data[:cut].rstrip().endswith((b"</doc>", (found or ["?"])[-1].encode()))
        between |= name == "a.arrow" and data[cut : cut + 4] == b"\xff" * 4
        assert drops or found == texts or between, cut


def saved_dataset(folder, texts):
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": None}
    return {
        f"{folder}/cache-0123456789abcdef.arrow": arrow(["mapped"]),
        f"{folder}/data-00000-of-00001.arrow": arrow(texts),
        f"{folder}/dataset_info.json": b'{"features": {}}',
        f"{folder}/state.json": json.dumps(state, indent=2).encode(),
    }


def test_of_a_saved_dataset_dict_only_train_is_read(tmp_path, capsys):
    files = saved_dataset("set/test", ["a"]) | saved_dataset("set/train", ["b", "c"])
    assert read(write(tmp_path / "set.zip", zipped(files))) == ["b", "c"]
    files |= saved_dataset("set/unsupervised", ["d"]) | {"set/dataset_dict.json": b"{}"}
    for name, data in files.items():
        write(tmp_path / name, data)
    assert read(tmp_path / "set") == ["b", "c"]
    assert f"{tmp_path}/set/test" in capsys.readouterr().out
    assert read(tmp_path / "set" / "test") == ["a"]


@pytest.mark.parametrize(
    ("train", "held_out"),
    [
        (["ar-train-0", "ar-train-1", "extra"], ["ar-valid"]),
        (["train-00000-of-00001"], ["test-00000-of-00001", "validation-00000-of-00001"]),
        (["ar/train/0"], ["ar/test/0"]),
        (["dev", "test"], []),
        (["contest", "train"], []),
    ],
)
def test_of_named_splits_a_corpus_is_train(tmp_path, train, held_out):
    folder = tmp_path / "test"  # What holds them all is no split.
    paths = [write(folder / f"{name}.jsonl", jsonl([name])) for name in [*train, *held_out]]
    packed = zipped({f"{name}.jsonl": jsonl([name]).encode() for name in [*train, *held_out]})
    for pattern in (folder, folder / "**" / "*.jsonl", write(tmp_path / "all.zip", packed)):
        assert read(pattern) == train
        assert list(documents(pattern, splits="held-out")) == (held_out or train)
        assert sorted(documents(pattern, splits="all")) == sorted(train + held_out)
    assert read(paths) == train + held_out


def test_a_file_of_text_may_be_called_state_json(tmp_path):
    write(tmp_path / "news" / "sport.json", jsonl(["a"]))
    write(tmp_path / "news" / "state.json", jsonl(["b"]))
    assert read(tmp_path / "news") == ["a", "b"]


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar", tarred)])
def test_an_archive_reads_as_its_folder_does(tmp_path, name, pack):
    files = {
        "./d/.hidden/a.txt": b"no",
        "d/1.csv": table(["a"]).encode("utf-16"),
        "d/2.jsonl.gz": gzip.compress(jsonl(["b"]).encode()),
        "d/3.parquet": parquet(["c"]),
        "d/4/wiki_00": wiki(["d"]),
        "d/5.sh": b"no",
        "d/6.txt": b"",
        "d/README.md": b"no",
    }
    for member, data in files.items():
        write(tmp_path / member, data)
    path = write(tmp_path / name, pack(files | {"__MACOSX/d/._1.csv": bytes(99)}))
    assert read(path) == read(tmp_path / "d") == [*"abcd"]
    path = write(tmp_path / name, pack({"in/x.jsonl": b'"a"\n{\n"z"'}))
    with pytest.raises(InputError, match=f"{name}, in/x.jsonl, line 2: not valid JSON"):
        read(path)
    assert skipping(path) == (["a", "z"], {"broken": 1})


def test_members_that_cannot_be_read_are_refused_by_name(tmp_path):
    link, packed = tarfile.TarInfo("link.txt"), io.BytesIO()
    link.type, link.linkname = tarfile.SYMTYPE, "a.txt"
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(link)
    locked = bytearray(zipped({"a.txt": b"a"}))
    locked[locked.index(b"PK\x01\x02") + 8] |= 1
    for name, data, words in [
        ("a.tar", packed.getvalue(), "link.txt: it is a link"),
        ("a.zip", locked, "a.txt: .*encrypted"),
        ("a.zip", zipped({"in.zip": zipped({"a.txt": b"a"})}), "in.zip: it is an archive"),
    ]:
        with pytest.raises(InputError, match=f"{name}, .*{words}"):
            skipping(write(tmp_path / name, data))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "arrow"])
def test_nested_keys_and_lists_of_paragraphs(tmp_path, suffix):
    rows = [
        {"n": 1, "T": {"en": "no", "ar": t, "parts": [t, None, "z"]}, "all": [t, "z"]} for t in GOOD
    ]
    rows.insert(5, {"n": 2, "T": {"en": "no", "ar": None, "parts": None}, "all": []})
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=64)
    elif suffix == "arrow":
        pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path, chunksize=64)
    else:
        write(path, json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    assert skipping(path, text_key="t.ar") == (GOOD, {"empty": 1})
    assert read(path, text_key="all") == read(path, text_key="T.parts") == [f"{t}\nz" for t in GOOD]
    names = "'T.en', 'T.ar'|'T.ar', 'T.en'"  # An older pyarrow sorts a struct's fields.
    with pytest.raises(InputError, match=rf"no field 'text'; found \['n', ({names})"):
        read(path)
    options = ReadOptions(text_key="T.ar")
    spans = divide(survey(str(path), options), options, 5000)
    found = [
        t.decode() for span in spans for t in span_texts(span, options) if isinstance(t, bytes)
    ]
    assert found == GOOD and (len(spans) > 1) == (suffix in ("jsonl", "parquet"))


@pytest.mark.usefixtures("no_drawing")
def test_every_container_gives_the_same_tokenizer_and_bins(tmp_path):
    def build(corpora):
        run_dir = tmp_path / str(len(list(tmp_path.iterdir())))
        tokenizer = build_tokenizer(
            TokenizerSettings(run_dir=run_dir, corpora=corpora, vocab_size=280)
        )
        bins = build_bins(BinsSettings(run_dir=run_dir, piece_mb=0.01))
        files = [tokenizer.folder / "tokenizer" / "tokenizer.json", bins.folder / "ar.bin"]
        return [file.read_bytes() for file in files]

    packed = [write(tmp_path / "in" / name, pack(GOOD)) for name, pack in CONTAINERS.items()]
    plain = write(tmp_path / "in" / "plain.jsonl", jsonl(GOOD * len(packed)))
    assert build({"ar": packed}) == build({"ar": plain})
    assert 0.5 < estimate_text_size(packed) / estimate_text_size([plain]) < 2


RNG = np.random.default_rng(0)
BINARY = {
    "random": RNG.bytes(3000),
    "short": RNG.bytes(200),
    "token ids": RNG.integers(0, 2048, 2000).astype(np.uint16).tobytes(),
    "integers": np.arange(100, dtype=np.int32).tobytes(),
    "floats": RNG.normal(size=500).astype(np.float32).tobytes(),
    "zeros": bytes(1000),
    "arrow": arrow(GOOD),
    "pickle": pickle.dumps(GOOD),
}


@pytest.mark.parametrize("content", BINARY)
@pytest.mark.parametrize(
    "encoding", ["auto", "cp1256", "latin-1", "utf-16-le", "utf-32-le", "gb18030"]
)
def test_binary_data_is_never_text(tmp_path, content, encoding):
    # Small 16-bit numbers are the UTF-16 of letters, so a text file that declares it is believed.
    as_text = [] if (content, encoding) == ("token ids", "utf-16-le") else ["a.txt"]
    for name in ("a.bin", "a.csv", "a.jsonl", *as_text):
        with pytest.raises(InputError):
            skipping(write(tmp_path / name, BINARY[content]), encoding=encoding)


@pytest.mark.parametrize("encoding", ["auto", "cp1256"])
def test_binary_data_is_refused_after_text_and_in_a_column(tmp_path, encoding):
    path = write(tmp_path / "a.txt", b"a line\n" * 20_000 + BINARY["random"])
    with pytest.raises(InputError, match="line 2000[12]: .*windows-1256"):
        skipping(path, encoding=encoding)
    with pytest.raises(InputError, match="row 1: .*binary"):
        skipping(write(tmp_path / "a.parquet", parquet([BINARY["random"]])), encoding=encoding)
    assert read(write(tmp_path / "a.txt", b"a\r\nb\r\n\x1a" + bytes(500))) == ["a", "b"]


@pytest.mark.parametrize("suffix", TEXT_WRITERS)
def test_windows_1256_late_in_a_file_is_not_skipped(tmp_path, suffix):
    texts = ["plain words " * 10] * 1000 + ["ذهب الولد إلى المدرسة"] * 3
    path = write(tmp_path / f"a.{suffix}", TEXT_WRITERS[suffix](texts).encode("cp1256"))
    line = {"json": 1, "csv": 1002, "tsv": 1002}.get(suffix, 1001)
    options, words = ReadOptions(on_error="skip"), f"line {line}: .*windows-1256.*encoding"
    with pytest.raises(InputError, match=words) as caught:
        for span in divide(survey(path, options), options, 20_000):
            list(span_texts(span, options))
    assert "on_error" not in str(caught.value)
    assert len(read(path, encoding="cp1256")) == 1003


def repeated(piece, count):
    """Return a gzip file of `count` copies of `piece`, compressing only one."""
    return gzip.compress(piece) * count


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
def test_bombs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    newlines = repeated(b"\n" * 2**22, 2**10)  # 4 GiB
    line = repeated(b"a" * 2**22, 2**10)
    header = tarfile.TarInfo("a.txt")
    header.size = 2**32
    bombs = {f"newlines.{suffix}.gz": newlines for suffix in ("txt", "jsonl", "json")}
    bombs["newlines.csv.gz"] = gzip.compress(b"text\n") + newlines
    bombs["line.txt.gz"] = line
    bombs["line.tar.gz"] = gzip.compress(header.tobuf()) + line
    bombs["nested.zip"] = zipped({"a.txt.gz": line})
    bombs["many.zip"] = zipped({f"{n}.txt.gz": repeated(b" " * 2**22, 4) for n in range(20)})
    nulls = pa.table({"text": pa.nulls(10**7, pa.string())})
    pq.write_table(nulls, tmp_path / "nulls.parquet")
    paths = [str(tmp_path / "nulls.parquet"), *(write(tmp_path / n, d) for n, d in bombs.items())]
    script = """if True:
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        from nawah_lib.corpus.options import ReadOptions
        from nawah_lib.corpus.read import check_corpora
        for path in sys.argv[1:]:
            try:
                check_corpora({"ar": path}, ReadOptions(on_error="skip"))
            except ValueError as error:
                print(error)
    """
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Each thread reserves memory.
    done = subprocess.run(
        [sys.executable, "-c", script, *paths], capture_output=True, text=True, env=variables
    )
    assert done.returncode == 0, done.stderr
    for path, message in zip(paths, done.stdout.splitlines(), strict=True):
        assert message.startswith(path) and "the limit" in message


def test_ordinary_text_never_meets_the_limit_on_unpacking(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREE_BYTES", 2**21)
    texts = [" ".join(GOOD[n % 280 : n % 280 + 20]) for n in range(50)]
    member = gzip.compress(jsonl(texts).encode())
    packed = zipped({f"{n}.jsonl.gz": member for n in range(40)})
    assert read(write(tmp_path / "a.zip", packed)) == texts * 40
    with pytest.raises(InputError, match="more than 200 times its size"):
        read(write(tmp_path / "a.zip", zipped({"a.txt": b"a" * 2**22})))
