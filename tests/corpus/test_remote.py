import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import yaml

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.spans import divide, span_texts, survey
from nawah_lib.runs import remote
from nawah_lib.runs.errors import InputError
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


def test_the_profiles_addresses_through_the_hubs_client_and_a_local_server(tmp_path):
    files = {}
    for repo, paths in HUB.items():
        listings = {"": {}}
        for path in paths:
            data = files[f"/datasets/{repo}/resolve/main/{path}"] = parquet([path])
            entry = {"type": "file", "path": path, "size": len(data), "oid": "1"}
            for parent in Path(path).parents:
                folder = "" if parent == Path() else f"/{parent.as_posix()}"
                listings.setdefault(folder, {})[entry["path"]] = entry
                entry = {"type": "directory", "path": parent.as_posix(), "oid": "0"}
        api = f"/api/datasets/{repo}"
        files[api] = files[f"{api}/revision/main"] = json.dumps({"id": repo}).encode()
        for folder, entries in listings.items():
            name = folder[:1] + folder[1:].replace("/", "%2F")
            files[f"{api}/tree/main{name}"] = json.dumps([*entries.values()]).encode()
    params = Path(__file__).parents[2] / "params"
    patterns = [
        pattern
        for profile in ("wiki", "full")
        for pattern in yaml.safe_load((params / profile / "01_tokenizer.yaml").read_text())[
            "corpora"
        ].values()
    ]
    script = (
        "import json, sys; from nawah_lib.corpus.read import documents; "
        "print(json.dumps([list(documents(p)) for p in json.loads(sys.argv[1])]))"
    )
    with serve(files) as (address, _):
        # The client reads its server's address once, on import.
        variables = {n: v for n, v in os.environ.items() if not n.startswith(("HF_", "HUGGING"))}
        variables |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", script, json.dumps(patterns)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[path] for paths in HUB.values() for path in paths[:-1]]
