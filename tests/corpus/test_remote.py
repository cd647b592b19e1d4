import gzip
import json
from pathlib import Path

import fsspec
import numpy as np
import pytest
import yaml
from huggingface_hub import HfFileSystem, constants

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import check_corpora, documents
from nawah_lib.corpus.spans import divide, span_texts, survey
from nawah_lib.runs import remote
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.identity import differences, make_identity
from nawah_lib.runs.manifest import describe_inputs
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from tests.corpus.files import jsonl, parquet, random_texts, serve

TEXTS = random_texts(2000)
FILES = {
    "/a.jsonl": jsonl(TEXTS).encode(),
    "/a.jsonl.gz": gzip.compress(jsonl(TEXTS).encode()),
    "/a.parquet": parquet(TEXTS, rows=250),
}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0, 0, 0, 0))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_a_download_survives_errors_and_dropped_connections(name, ranges, capsys):
    with serve(FILES, ranges) as (address, mishaps):
        mishaps += [503, 503, 429, "drop", "drop", 500, "drop"]
        assert list(documents(address + name + "?download=true")) == TEXTS
    assert len(mishaps) < 3
    assert "Trying again" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["/a.jsonl", "/a.parquet"])
def test_a_remote_file_is_divided_where_its_server_gives_ranges(name):
    options = ReadOptions()
    for ranges in (True, False):
        with serve(FILES, ranges) as (address, _):
            spans = divide(survey(address + name, options), options, 30_000)
            assert (len(spans) > 1) == ranges
            assert [text.decode() for span in spans for text in span_texts(span, options)] == TEXTS


def test_a_lasting_failure_is_an_error_even_when_skipping():
    with serve(FILES) as (address, mishaps):
        with pytest.raises(InputError, match="b.jsonl: no such file"):
            list(documents(address + "/b.jsonl"))
        mishaps += [503] * 100
        with pytest.raises(InputError, match="a.jsonl: cannot be read.*503"):
            list(documents(address + "/a.jsonl", ReadOptions(on_error="skip")))


def test_folders_and_globs_of_any_fsspec_system():
    system = fsspec.filesystem("memory")
    system.pipe({f"/corpus{name}": data for name, data in FILES.items()})
    try:
        assert list(documents("memory://corpus")) == TEXTS * 3
        assert list(documents("memory://corpus/*.parquet")) == TEXTS
    finally:
        system.rm("/corpus", recursive=True)


# The files of the Hub's data sets, as their cards lay them out. The last of each is not wanted.
HUB = {
    "wikimedia/wikipedia": [
        "20231101.ar/train-00000-of-00007.parquet",
        "20231101.en/train-00000-of-00041.parquet",
        "20231101.ary/train-00000-of-00001.parquet",
    ],
    "HuggingFaceFW/fineweb-2": [
        "data/arb_Arab/train/000_00000.parquet",
        "data/arb_Arab/test/000_00000.parquet",
    ],
    "HuggingFaceFW/fineweb-edu": [
        "sample/10BT/000_00000.parquet",
        "sample/100BT/000_00000.parquet",
    ],
}


def hub_files(repo, contents, commit="a" * 40):
    """Return the pages that the Hub serves for a data set whose files are path -> bytes."""
    files, listings = {}, {"": {}}
    for path, data in contents.items():
        for revision in ("main", commit):
            files[f"/datasets/{repo}/resolve/{revision}/{path}"] = data
        entry = {"type": "file", "path": path, "size": len(data), "oid": "1"}
        for parent in Path(path).parents:
            folder = "" if parent == Path() else f"/{parent.as_posix()}"
            listings.setdefault(folder, {})[entry["path"]] = entry
            entry = {"type": "directory", "path": parent.as_posix(), "oid": "0"}
    api = f"/api/datasets/{repo}"
    for revision in ("main", commit):
        described = json.dumps({"id": repo, "sha": commit}).encode()
        files[api] = files[f"{api}/revision/{revision}"] = described
        for folder, entries in listings.items():
            name = folder[:1] + folder[1:].replace("/", "%2F")
            files[f"{api}/tree/{revision}{name}"] = json.dumps([*entries.values()]).encode()
    return files


@pytest.fixture
def hub(monkeypatch):
    """Point the Hub's client at a local server. Yields its pages, and the sizes that it sent."""
    files, sent = {}, []
    with serve(files, sent=sent) as (address, _):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield files, sent
    HfFileSystem.clear_instance_cache()


def test_the_profiles_addresses_through_the_hubs_client_and_a_local_server(hub):
    for repo, paths in HUB.items():
        hub[0].update(hub_files(repo, {path: parquet([path]) for path in paths}))
    params = Path(__file__).parents[2] / "params"
    profiles = [(params / name / "01_tokenizer.yaml").read_text() for name in ("wiki", "full")]
    patterns = [
        pattern for text in profiles for pattern in yaml.safe_load(text)["corpora"].values()
    ]
    found = [list(documents(pattern)) for pattern in patterns]
    assert found == [[path] for paths in HUB.values() for path in paths[:-1]]


def test_offline_the_hub_fails_at_once_with_the_cause(hub, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="hf://datasets/a/b/.*HF_HUB_OFFLINE is set.*Unset it"):
        list(documents("hf://datasets/a/b/*.parquet"))
    assert "Trying again" not in capsys.readouterr().err


def test_inputs_record_the_hubs_commit_which_alone_outdates_nothing(hub, tmp_path):
    inputs, described = {"ar": "hf://datasets/a/b/*.parquet"}, []
    for commit in ("a" * 40, "b" * 40):
        hub[0].update(hub_files("a/b", {"1.parquet": parquet(["a"])}, commit))
        described.append(describe_inputs(inputs, tmp_path))
        assert described[-1]["ar"]["revisions"] == {"datasets/a/b": commit}
    del described[0]["ar"]["revisions"]  # As the first release wrote it
    assert differences(*(make_identity({}, one) for one in described)) == []


@pytest.mark.parametrize("address", ["hf://datasets/a/b/*.txt", "hf://datasets/a/b@main/1.txt"])
def test_a_stage_reads_the_commit_that_it_records(hub, tmp_path, address):
    hub[0].update(hub_files("a/b", {"1.txt": b"old"}, "a" * 40))
    with open_stage(TokenizerSettings(run_dir=tmp_path), {"ar": address}) as stage:
        hub[0].update(hub_files("a/b", {"1.txt": b"new"}, "b" * 40))
        assert list(documents(address)) == ["old"]
        assert list(stage.inputs["ar"]["revisions"].values()) == ["a" * 40]
    assert list(documents(address)) == ["new"]


@pytest.mark.parametrize("name", ["a.parquet", "a.txt"])
def test_a_file_on_the_hub_is_fetched_about_once(hub, name):
    letters = np.random.default_rng(0).integers(97, 123, (29_000, 1000), np.uint8)
    texts, options = [row.tobytes().decode() for row in letters], ReadOptions()
    data = parquet(texts, rows=200) if name == "a.parquet" else "\n".join(texts).encode()
    files, sent = hub
    files.update(hub_files("a/b", {name: data}))
    [address] = check_corpora({"ar": "hf://datasets/a/b/a.*"}, options)["ar"]
    checking = sum(sent) if name == "a.parquet" else 0  # Of text, it takes a block of 5 MiB.
    for read in (
        lambda: documents(address),
        lambda: (
            text.decode()
            for span in divide(survey(address, options), options, 2**22)
            for text in span_texts(span, options)
        ),
    ):
        sent.clear()
        assert list(read()) == texts
        assert len(data) * 0.98 < checking + sum(sent) < len(data) * 1.1
