import gzip
import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nawah_lib.bins import pieces
from nawah_lib.bins.tokens import read_provenance
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import folder_lock
from nawah_lib.runs.manifest import read_manifest, stale_reasons
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins, first_sequences
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.folder import tokenizer_fingerprint
from tests.bins.encoding_runs import SMALL_PIECES, expected, make_tokenizer
from tests.bins.megatron_oracle import contents, read
from tests.corpus.files import jsonl, random_texts, write

TEXTS = random_texts(400)


def results(folder):
    return {n: data for n, data in contents(folder).items() if not n.startswith(("manif", "metr"))}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A finished run whose 01 has a text key of its own, a plain corpus and a compressed one."""
    folder = tmp_path_factory.mktemp("first")
    corpora = {
        "ar": write(folder / "ar.jsonl", jsonl(TEXTS, "body")),
        "en": write(folder / "en.jsonl.gz", gzip.compress(jsonl(TEXTS[::-1], "body").encode())),
    }
    given = make_tokenizer(folder / "given")
    run_dir = folder / "run"
    build_tokenizer(
        TokenizerSettings(run_dir=run_dir, corpora=corpora, text_key="body", tokenizer=given)
    )
    build_bins(BinsSettings(run_dir=run_dir, piece_mb=SMALL_PIECES))
    return run_dir


@pytest.fixture
def settings(first_run, tmp_path):
    """The same settings, for a copy of that run which has only its tokenizer."""
    shutil.copytree(first_run / "01_tokenizer", tmp_path / "run" / "01_tokenizer")
    return BinsSettings(run_dir=tmp_path / "run", piece_mb=SMALL_PIECES, workers=1)


def test_it_encodes_01s_corpora_and_records_the_tokenizer(first_run):
    folder, tokenizer = first_run / "02_bins", first_run / "01_tokenizer" / "tokenizer"
    ids = expected(tokenizer, TEXTS)
    assert read(folder / "ar") == [[row] for row in ids] == read(folder / "en")[::-1]
    assert read_provenance(folder / "ar").tokenizer == tokenizer_fingerprint(tokenizer)
    table, lengths = read_csv(folder / "bins.csv"), [len(row) for row in ids]
    assert list(table.columns[:3]) == ["language", "documents", "tokens"]
    row, whole = table.iloc[0], "".join(TEXTS)
    assert [row.language, row.documents, row.tokens] == ["ar", 400, sum(lengths)]
    assert [row.min_length, row.median_length, row.max_length] == [
        *np.percentile(lengths, [0, 50, 100])
    ]
    assert row.text_bytes == len(whole.encode())
    assert row.vowel_marks == pytest.approx(whole.count("\u064e") / len(whole))
    letters = [c.isascii() for c in whole if c.isalpha()]
    assert list(table.wrong_script) == pytest.approx([np.mean(letters), 1 - np.mean(letters)])
    for one in read_csv(folder / "lengths.csv").itertuples():
        assert one.documents == sum(one.from_tokens <= n <= one.to_tokens for n in lengths)
    assert first_sequences(read_manifest(folder)).text["ar"].startswith("<s>0 ")
    assert not (folder / ".work").exists()


def test_any_languages_with_any_names(settings, tmp_path):
    names = ["no", "عربي قديم", "pt.BR", "=1+1", "_$x$", "01"]
    corpus = write(tmp_path / "a.csv", 'Body\nمرحبا\nمرحبا\n"a" b\n')
    corpora = dict.fromkeys(names, corpus)
    build_bins(settings.replace(corpora=corpora, on_error="skip", deduplicate=True))
    assert list(read_csv(settings.folder / "bins.csv").language) == names
    assert all(len(read(settings.folder / name)) == 1 for name in names)
    drops = read_csv(settings.folder / "drops.csv").query("language == 'no' and records > 0")
    assert dict(zip(drops.reason, drops.records, strict=True)) == {"broken": 1, "duplicate": 1}


def test_it_is_rebuilt_for_what_changes_the_bins_and_for_nothing_else(settings, tmp_path, capsys):
    manifest = build_bins(settings)
    build_bins(settings.replace(workers=3, executor="ray", seed=5))
    assert "02_bins is up to date" in capsys.readouterr().out
    assert stale_reasons(manifest, settings.replace(max_tokens=50))
    recorded = read_manifest(settings.folder.parent / "01_tokenizer").settings
    other = {"fr": write(tmp_path / "fr.txt", "un\ndeux\ntrois\n")}
    build_tokenizer(TokenizerSettings(**recorded | {"corpora": other}, run_dir=settings.run_dir))
    assert stale_reasons(manifest)
    build_bins(settings)
    assert [path.name for path in settings.folder.glob("*.bin")] == ["fr.bin"]


def test_exclude_is_an_input_and_its_drops_are_counted(first_run, settings, tmp_path):
    long = [text for text in TEXTS if len(text.split()) > 20]
    held_out = write(tmp_path / "test.jsonl", jsonl(long[:2], "sentence"))
    result = build_bins(settings.replace(exclude=held_out))
    assert list(result.table("drops").query("records > 0").reason) == ["excluded"] * 2
    assert list(result.table("bins").dropped) == [2, 2] and not stale_reasons(result)
    write(tmp_path / "test.jsonl", jsonl(long[:3], "sentence"))
    assert [reason.name for reason in stale_reasons(result)] == ["exclude"]
    assert list(build_bins(settings.replace(exclude=held_out)).table("bins").documents) == [397] * 2
    result = build_bins(settings)
    assert results(settings.folder) == results(first_run / "02_bins")
    del result.settings["exclude"]  # As the first release recorded them
    assert not stale_reasons(result, settings)
    with pytest.raises(InputError, match="no such file"):
        settings.replace(exclude=tmp_path / "missing").check()


def test_bad_input_leaves_earlier_bins_whole(first_run, settings, tmp_path):
    shutil.copytree(first_run / "02_bins", settings.folder)
    inside = write(settings.folder / "fr.json", jsonl(TEXTS, "body"))
    before = contents(settings.folder)
    broken = write(tmp_path / "b.jsonl", jsonl(TEXTS, "body") + "{")
    for change, words in [
        ({"text_key": "txet"}, "no field 'txet'"),
        ({"text_key": "txet", "on_error": "skip"}, "no field 'txet'"),
        ({"corpora": {"ar": tmp_path / "missing"}}, "no such file"),
        ({"corpora": {"ar": write(tmp_path / "a.jsonl", "\n")}}, "is empty"),
        ({"corpora": {"ar": broken}}, "line 401"),
        ({"corpora": {"fr": inside}}, "could overwrite it"),
    ]:
        with pytest.raises(InputError, match=words):
            build_bins(settings.replace(**change))
        assert contents(settings.folder) == before
    with folder_lock(settings.folder), pytest.raises(InputError, match="another run"):
        build_bins(settings.replace(force=True))


def test_too_small_a_disk_is_refused_before_the_work(settings, monkeypatch):
    usage = shutil.disk_usage(settings.run_dir)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match="Free some space"):
        build_bins(settings)
    assert not list(settings.folder.rglob("*.piece"))


KILLED_RUN = """
import os, signal, sys
from nawah_lib.bins import pieces
from nawah_lib.stages.bins import settings
from nawah_lib.stages.bins import stage
from nawah_lib.runs import files

replace, left = files.replace, int(sys.argv[2])

def replace_or_die(source, target):
    global left
    left -= target.suffix == ".piece" and target.parent.name == "1"
    if left < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)

files.replace = replace_or_die
stage.build_bins(settings.BinsSettings(run_dir=sys.argv[1], piece_mb=0.002, workers=1))
"""


def test_after_kill_9_it_goes_on_from_its_pieces(first_run, settings, monkeypatch):
    # It dies inside the compressed file, between writing a piece and naming it.
    done = subprocess.run([sys.executable, "-c", KILLED_RUN, settings.run_dir, "9"], timeout=60)
    assert done.returncode == -signal.SIGKILL
    assert contents(settings.folder) == {}
    saved = sorted(settings.folder.rglob("*.piece"))
    saved[0].write_bytes(saved[0].read_bytes()[:-1] + b"?")  # As a power cut might leave it
    made, make = [], pieces._next_piece
    monkeypatch.setattr(pieces, "_next_piece", lambda *given: made.append(1) or make(*given))
    metrics = build_bins(settings.replace(workers=3)).metrics
    assert results(settings.folder) == results(first_run / "02_bins")
    assert metrics["reused_pieces"] == len(saved) - 1 == metrics["pieces"] - len(made) > 9


def test_after_a_full_disk_it_goes_on_from_its_pieces(first_run, settings, capsys):
    inputs = contents(first_run.parent)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # The system refuses to write more of a file than this: a piece fits, and a bin does not.
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        with pytest.raises(InputError, match="Free some space"):
            build_bins(settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(settings.folder) == {}
    assert build_bins(settings).metrics["reused_pieces"] > 3
    assert results(settings.folder) == results(first_run / "02_bins")
    assert contents(first_run.parent) == inputs


def test_real_text_gives_tokenizers_ids(shared, settings):
    corpus = shared / "data" / "corpus" / "ar-valid.jsonl.gz"
    build_bins(settings.replace(corpora={"ar": corpus}, text_key="text", piece_mb=0.5))
    texts = [json.loads(line)["text"] for line in gzip.decompress(corpus.read_bytes()).splitlines()]
    ids = expected(Path(settings.run_dir) / "01_tokenizer" / "tokenizer", texts)
    assert np.array_equal(np.fromfile(settings.folder / "ar.bin", "<u2"), np.concatenate(ids))
