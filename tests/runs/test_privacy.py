from pathlib import Path

import pytest

from nawah_lib.runs.addresses import authorise, withhold
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand, resolve
from nawah_lib.runs.privacy import public, recall, remember


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("/work here/project/data/a.txt", "data/a.txt"),
        ("/mnt/Jane Doe/corpus/a.txt", "…/a.txt"),
        ("/mnt/jane/a.txt: cannot be read", "…/a.txt: cannot be read"),
        ("See /work here/project/x and /mnt/jane/y.", "See x and …/y."),
        ("model was '/mnt/Jane Doe/bert' and/or 1/2", "model was '…/bert' and/or 1/2"),
        ("From /home/Jane Doe/models/bert.", "From …/bert."),
        ("https://me:p@ss@host.org/a/b.gz?token=1&x=2: gone", "https://host.org/a/b.gz: gone"),
        ("s3://key:secret@bucket/a?.txt", "s3://bucket/a?.txt"),
        ("hf://gpt2@main/file", "hf://gpt2@main/file"),
        ("zip://*::https://token@host.org/a.zip", "zip://*::https://host.org/a.zip"),
        ("file:///mnt/jane/a.txt", "file://…/a.txt"),
        (
            "Writing to /mnt/c/Users/Jane Doe/OneDrive - Acme/run (seed 1).",
            "Writing to …/run (seed 1).",
        ),
        ("Read /mnt/jane/a.txt at 9 MB/s", "Read …/a.txt at 9 MB/s"),
        ("../Jane Doe/clients/bert", "…/bert"),
        ("~/clients/bert", "…/bert"),
        ("~/p$ curl https://host.org/a?token=hunter2", "~/p$ curl https://host.org/a"),
        ("http:/me:hunter2@host.org/a: no dataset", "http://host.org/a: no dataset"),
        (r"re.split(r'/(\w+)/', text)", r"re.split(r'/(\w+)/', text)"),
        ("owner/name", "owner/name"),
        ("</s> a/b/c", "</s> a/b/c"),
    ],
)
def test_what_is_shown_has_no_secret_and_no_outside_folder(given, shown, monkeypatch):
    monkeypatch.setenv("NAWAH_ROOT", "/work here/project")
    monkeypatch.setenv("HOME", "/home/Jane Doe")
    assert public(given) == public(shown) == shown
    assert public({"k": [given, 1]}) == {"k": [shown, 1]}


def test_secrets_return_only_for_a_request(tmp_path, monkeypatch):
    monkeypatch.setenv("NAWAH_SECRETS", "{}")
    first, second = (f"https://me:hunter2@host.org/data?id={n}&key=hunter2" for n in (1, 2))
    assert "hunter2" not in resolve(first) != resolve(second)
    assert [authorise(resolve(resolve(one))) for one in (first, second)] == [first, second]
    assert authorise("https://host.org/listed") == "https://me:hunter2@host.org/listed"
    assert authorise("https://other.org/data") == "https://other.org/data"

    remember(tmp_path, "corpus", [first, Path("/mnt/jane/a.txt")])
    assert recall(tmp_path, "corpus") == [withhold(first), "/mnt/jane/a.txt"]
    assert (tmp_path / ".nawah/.gitignore").read_text() == "*\n"
    monkeypatch.setenv("NAWAH_SECRETS", "{}")  # As in a later process
    with pytest.raises(InputError, match="host.org/data: its query"):
        expand(recall(tmp_path, "corpus")[0])
