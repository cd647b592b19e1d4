import gzip
import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from nawah_lib import SplitSettings, split_bins
from nawah_lib.bins import pieces
from nawah_lib.bins.records import read_provenance
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest, stale_reasons
from nawah_lib.stages.bins import stage
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins, conclusion, first_sequences
from nawah_lib.stages.corpus import held_out_texts
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from nawah_lib.tokenizer.folder import tokenizer_fingerprint
from tests.bins.encoding_runs import SMALL_PIECES, expected, make_tokenizer
from tests.bins.megatron_oracle import contents, read
from tests.corpus.files import jsonl, random_texts, serve, write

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
    shutil.copytree(first_run, tmp_path / "run", ignore=shutil.ignore_patterns("02_bins"))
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


def test_the_sample_is_read_whatever_01s_options_for_its_other_files(tmp_path):
    run_dir, given = tmp_path / "sample", make_tokenizer(tmp_path / "given")
    build_tokenizer(TokenizerSettings(run_dir=run_dir, text_key="body", tokenizer=given))
    assert build_bins(BinsSettings(run_dir=run_dir)).table("bins").documents.all()


def test_any_languages_with_any_names(settings, tmp_path):
    names = ["no", "عربي قديم", "pt.BR", "=1+1", "_$x$", "01"]
    corpus = write(tmp_path / "a.csv", 'Body\nمرحبا\nمرحبا\n"a" b\n')
    corpora = dict.fromkeys(names, corpus)
    build_bins(settings.replace(corpora=corpora, on_error="skip"))
    assert list(read_csv(settings.folder / "bins.csv").language) == names
    assert all(len(read(settings.folder / name)) == 1 for name in names)
    drops = read_csv(settings.folder / "drops.csv").query("language == 'no' and records > 0")
    assert dict(zip(drops.reason, drops.records, strict=True)) == {"broken": 1, "duplicate": 1}


def test_it_is_rebuilt_for_what_changes_the_bins_and_for_nothing_else(settings, tmp_path):
    manifest = build_bins(settings)
    assert not stale_reasons(manifest, settings.replace(workers=3, executor="ray", seed=5))
    assert stale_reasons(manifest, settings.replace(max_tokens=50))
    recorded = read_manifest(settings.folder.parent / "01_tokenizer").settings
    other = {"fr": write(tmp_path / "fr.txt", "un\ndeux\ntrois\n")}
    build_tokenizer(TokenizerSettings(**recorded | {"corpora": other}, run_dir=settings.run_dir))
    assert stale_reasons(manifest)
    build_bins(settings)
    assert [path.name for path in settings.folder.glob("*.bin")] == ["fr.bin"]


def test_exclude_is_an_input_and_its_drops_are_counted(settings, tmp_path):
    long = [text for text in TEXTS if len(text.split()) > 20]
    held_out = write(tmp_path / "test.jsonl", jsonl(long[:2], "sentence"))
    result = build_bins(settings.replace(exclude=held_out))
    assert list(result.table("drops").query("records > 0").reason) == ["excluded"] * 2
    assert list(result.table("bins").dropped) == [2, 2] and not stale_reasons(result)
    write(tmp_path / "test.jsonl", jsonl(long[:3], "sentence"))
    assert [reason.name for reason in stale_reasons(result)] == ["exclude"]
    with pytest.raises(InputError, match="no such file"):
        settings.replace(exclude=tmp_path / "missing").check()


def documents_of(result):
    return [row for (row,) in read(result.folder / "ar")]


def test_dev_and_test_rows_stay_out_and_a_later_task_rebuilds_nothing(settings, tmp_path):
    rows = [f"row {n} of the task says {n * 7919} things" for n in range(60)]
    for name, first in [("train", 0), ("dev", 20), ("test", 40)]:
        lines = [f"{rows[n]}\t{'ab'[n % 2]}" for n in range(first, first + 20)]
        write(tmp_path / f"mine-en-{name}.tsv", "\n".join(["text\tlabel", *lines]))
    texts = [f"It began so. {row}. And so it ended." for row in rows]
    corpus = write(tmp_path / "a.jsonl", jsonl(texts, "body"))
    untold = settings.replace(corpora={"ar": corpus})
    told = untold.replace(tasks=tmp_path / "mine-*.tsv")
    ids = expected(Path(settings.run_dir) / "01_tokenizer" / "tokenizer", texts)
    first = build_bins(untold)
    assert not stale_reasons(first, told) and documents_of(build_bins(told)) == ids
    (first.folder / "ar.bin").write_bytes(b"")
    assert documents_of(build_bins(told)) == ids  # Restored as it was
    result = build_bins(told.replace(force=True))
    assert documents_of(result) == ids[:20]
    assert result.table("drops").set_index("reason").records["excluded"] == 40


def test_01s_tasks_are_split_as_01_split_them_and_02s_own_options_count(tmp_path):
    lines = [f"row {n} of the task says {n * 7919} things\t{'ab'[n % 2]}" for n in range(60)]
    task = write(tmp_path / "mine.tsv", "\n".join(["text\tlabel", *lines]))
    first = TokenizerSettings(run_dir=tmp_path, vocab_size=300, tasks=task, seed=7)
    build_tokenizer(first)
    second = BinsSettings(run_dir=tmp_path)
    assert held_out_texts(second) == first.task_texts() != first.replace(seed=1234).task_texts()
    pairs = write(tmp_path / "pairs.tsv", "ar\ten\nنعم\tyes\nلا\tno")
    assert "yes" in held_out_texts(second.replace(task_options={"retrieval": str(pairs)}))


@pytest.mark.parametrize("text", ["2.5e9", "25E8", "25e+8", "2_500_000_000"])
def test_max_tokens_may_be_written_with_an_exponent(text):
    assert BinsSettings(max_tokens=text).max_tokens == 25 * 10**8


def test_01s_valid_corpora_stay_out_even_of_a_resumed_run(settings, tmp_path, monkeypatch):
    stopped(settings, monkeypatch, after=5)
    valid = write(tmp_path / "valid.jsonl", jsonl(TEXTS[:3], "body"))
    recorded = read_manifest(settings.folder.parent / "01_tokenizer").settings
    monkeypatch.setattr(stage, "held_out_texts", lambda _: TEXTS[:3])
    assert build_bins(settings).metrics["reused_pieces"] == 0
    monkeypatch.undo()
    values = recorded | {"valid_corpora": {"ar": valid}}
    build_tokenizer(TokenizerSettings(**values, run_dir=settings.run_dir))
    found = documents_of(build_bins(settings.replace(force=True)))
    ids = expected(Path(settings.run_dir) / "01_tokenizer" / "tokenizer", TEXTS)
    assert len(found) > 300 and not any(row in found for row in ids[:3])


def test_the_share_that_was_used_is_stated(settings, capsys):
    result = build_bins(settings.replace(max_tokens=4000, piece_mb=4))
    row, drops = result.table("bins").iloc[0], result.table("drops").set_index("reason")
    tokenizer = Path(settings.run_dir) / "01_tokenizer" / "tokenizer"
    assert row.share_used == pytest.approx(4000 / sum(map(len, expected(tokenizer, TEXTS))), 0.1)
    assert row.documents + drops.records["unsampled"].iloc[0] == len(TEXTS)
    share = f"{100 * row.share_used:.3g}%"
    assert share in capsys.readouterr().out and share in conclusion(result.table("bins"))
    assert conclusion(bins := result.table("bins")).startswith("No: most letters of the English")
    assert conclusion(bins[:1]).startswith(f"Yes: {row.documents} documents became 4,000 tokens")
    assert conclusion(bins[:1].assign(unknown_share=0.2)).startswith("No: 20.0% of the Arabic")


def test_bins_of_an_earlier_release_stay_as_they_are_until_they_are_built_anew(settings, tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl(TEXTS[:5] * 2 + TEXTS[5:], "body"))
    unset = settings.replace(corpora={"ar": corpus}, max_tokens=3000, piece_mb=4)
    old = build_bins(unset.replace(deduplicate=False, sampling="start"))
    assert "duplicate" not in set(old.table("drops").reason)  # None were sought.
    assert {reason.name for reason in stale_reasons(old, unset)} == {"deduplicate", "sampling"}
    record = json.loads((old.folder / "manifest.json").read_text())
    del record["resolved"], record["settings"]["sampling"]
    (old.folder / "manifest.json").write_text(json.dumps(record))
    before = documents_of(old)
    for _ in range(2):
        stored = read_manifest(old.folder)
        assert not stale_reasons(stored, unset)
        assert stale_reasons(stored, unset.replace(deduplicate=True))
        (old.folder / "ar.bin").write_bytes(b"")
        assert documents_of(build_bins(unset)) == before
    new = build_bins(unset.replace(force=True))
    assert documents_of(new) != before
    assert not stale_reasons(new, unset.replace(deduplicate=True, sampling="spread"))


@pytest.mark.parametrize("given", [{"exclude_encoding": "auto"}, {}])
def test_a_folder_of_held_out_text_has_its_own_encoding_and_any_extensions(
    settings, tmp_path, given
):
    texts = ["أين ذهبت بطاقتي الجديدة", "تغادر العبارة الجزيرة عند الفجر", "هذا النص يبقى"]
    corpus = write(tmp_path / "a.txt", "\n".join(texts).encode("cp1256"))
    write(tmp_path / "test" / "a.txt", texts[0])
    write(tmp_path / "test" / "flores.devtest", texts[1])
    settings = settings.replace(
        corpora={"ar": corpus}, encoding="windows-1256", text_key="text", exclude=tmp_path / "test"
    )
    assert list(build_bins(settings.replace(**given)).table("bins").documents) == [1]
    with pytest.raises(InputError, match="exclude_encoding"):
        build_bins(settings.replace(exclude=corpus, **given))


def test_bad_input_leaves_earlier_bins_whole(first_run, settings, tmp_path):
    shutil.copytree(first_run / "02_bins", settings.folder)
    inside = write(settings.folder / "fr.json", jsonl(TEXTS, "body"))
    before = contents(settings.folder)
    broken = write(tmp_path / "b.jsonl", jsonl(TEXTS, "body") + "{")
    for change, words in [
        ({"text_key": "txet"}, "txet"),
        ({"text_key": "txet", "on_error": "skip"}, "txet"),
        ({"corpora": {"ar": tmp_path / "missing"}}, "missing"),
        ({"corpora": {"ar": write(tmp_path / "a.jsonl", "\n")}}, "a.jsonl"),
        ({"corpora": {"ar": broken}}, "line 401"),
        ({"corpora": {"fr": inside}}, "fr.json"),
    ]:
        with pytest.raises(InputError, match=words):
            build_bins(settings.replace(**change))
        assert contents(settings.folder) == before


def test_too_small_a_disk_is_refused_before_the_work(settings, monkeypatch):
    usage = shutil.disk_usage(settings.run_dir)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match="Free some space"):
        build_bins(settings)
    assert not list(settings.folder.rglob("*.piece"))


def stopped(settings, monkeypatch, after):
    """Interrupt a run once it has saved so many pieces."""
    save, calls = pieces.Piece.save, count()

    def save_or_stop(piece, path):
        if next(calls) >= after:
            raise KeyboardInterrupt
        save(piece, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pieces.Piece, "save", save_or_stop)
        build_bins(settings)


def test_a_stopped_run_resumes_from_its_pieces(first_run, settings, monkeypatch):
    # It stops inside the compressed file, which is one partition.
    stopped(settings, monkeypatch, read_manifest(first_run / "02_bins").metrics["pieces"] - 5)
    assert contents(settings.folder) == {}
    saved = sorted(settings.folder.rglob("*.piece"))
    saved[0].write_bytes(saved[0].read_bytes()[:-1] + b"?")  # As a power cut might leave it
    made, make = [], pieces._next_piece
    monkeypatch.setattr(pieces, "_next_piece", lambda *given: made.append(1) or make(*given))
    metrics = build_bins(settings.replace(workers=3)).metrics
    assert results(settings.folder) == results(first_run / "02_bins")
    assert metrics["reused_pieces"] == len(saved) - 1 == metrics["pieces"] - len(made) > 9


def test_after_a_full_disk_it_resumes_from_its_pieces(first_run, settings, full_disk):
    inputs = contents(first_run.parent)
    with full_disk(12_000), pytest.raises(InputError, match="Free some space"):  # A piece fits.
        build_bins(settings)
    assert contents(settings.folder) == {}
    assert build_bins(settings).metrics["reused_pieces"] > 3
    assert results(settings.folder) == results(first_run / "02_bins")
    assert contents(first_run.parent) == inputs


def test_a_remote_file_that_changes_and_keeps_its_size_is_encoded_again(settings, monkeypatch):
    tokenizer = Path(settings.run_dir) / "01_tokenizer" / "tokenizer"
    versions = [[text.replace("e", letter) for text in TEXTS] for letter in "eai"]
    files = {"/a.jsonl": jsonl(versions[0], "body").encode()}
    with serve(files) as (address, _):  # It sends neither an ETag nor a date.
        remote = settings.replace(corpora={"ar": f"{address}/a.jsonl"})
        first = build_bins(remote)
        assert build_bins(remote).made == first.made and not stale_reasons(first, remote)
        files["/a.jsonl"] = jsonl(versions[1], "body").encode()
        assert [reason.name for reason in stale_reasons(first, remote)] == ["corpus ar"]
        stopped(remote, monkeypatch, after=5)
        assert len(list(settings.folder.rglob("*.piece"))) == 5
        files["/a.jsonl"] = jsonl(versions[2], "body").encode()
        assert build_bins(remote).metrics["reused_pieces"] == 0
    assert read(settings.folder / "ar") == [[row] for row in expected(tokenizer, versions[2])]


def test_files_beside_a_corpus_are_skipped_and_listed_and_nothing_private_is_stored(
    settings, tmp_path, capsys
):
    home = tmp_path / "my-secret-home"
    write(home / "corpus" / "a.jsonl", jsonl(TEXTS[:20], "body"))
    write(home / "corpus" / "download.sh", "wget a.jsonl\n")
    write(home / "corpus" / "log.html", "<p>200 OK</p>\n")
    held_out = write(home / "test.jsonl", jsonl(["a text that no document holds"]))
    with serve({"/b.jsonl": jsonl(TEXTS, "body").encode()}) as (address, _):
        signed = address.replace("://", "://me:secret@") + "/b.jsonl?key=secret"
        corpora = {"ar": home / "corpus", "en": signed}
        result = build_bins(settings.replace(corpora=corpora, exclude=held_out))
    printed = "".join(capsys.readouterr())
    assert list(result.table("bins").documents) == [20, 400]
    listed = [Path(file).name for file in result.metrics["skipped_files"]]
    assert listed == ["download.sh", "log.html"] and all(name in printed for name in listed)
    assert "secret" not in printed.replace(str(home), "")
    shards = split_bins(SplitSettings(run_dir=home, input_prefix=result.folder / "ar"))
    for folder in (result.folder, shards.folder):
        for name, data in contents(folder).items():
            assert b"secret" not in data and bytes(tmp_path) not in data, name


def test_real_text_gives_tokenizers_ids(shared, settings):
    corpus = shared / "data" / "corpus" / "ar-valid.jsonl.gz"
    build_bins(settings.replace(corpora={"ar": corpus}, text_key="text", piece_mb=0.5))
    texts = [json.loads(line)["text"] for line in gzip.decompress(corpus.read_bytes()).splitlines()]
    ids = expected(Path(settings.run_dir) / "01_tokenizer" / "tokenizer", texts)
    assert np.array_equal(np.fromfile(settings.folder / "ar.bin", "<u2"), np.concatenate(ids))
