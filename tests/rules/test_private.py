"""Rule 5: what people share holds nothing private."""

import shutil
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder
from tests.rules.project import (
    FOLDER_COMMANDS,
    HOME,
    PRIVATE,
    RUN,
    STAGES,
    commands,
    contents,
    home,
)

RECORDS = ("manifest.json", "metrics.json", "config.json", "README.md", ".html")


@pytest.mark.parametrize("name", [*STAGES, *FOLDER_COMMANDS, "report", "split", "merge"])
def test_a_result_names_no_outside_folder_and_quotes_no_text(name, finished, monkeypatch):
    monkeypatch.chdir(finished / "project")
    out = RUN / name if name in STAGES else commands()[name][1]
    files = contents(out if out.is_dir() else out.parent)
    assert files
    for file, content in files.items():
        assert HOME.encode() not in content and finished.name.encode() + b"/" not in content, file
        assert not (file.endswith(RECORDS) and PRIVATE.encode() in content), file


@pytest.mark.usefixtures("project")
def test_full_paths_are_in_one_file_that_git_ignores():
    holders = [p for p in RUN.rglob("*") if p.is_file() and HOME.encode() in p.read_bytes()]
    assert holders == [RUN / ".nawah/local.json"]
    assert Path(RUN, ".nawah/.gitignore").read_text() == "*\n"


@contextmanager
def serving(file):
    """Yield an address with a password and a token, at which a copy of a file is served."""
    shutil.copy(file, ".")

    class Guarded(SimpleHTTPRequestHandler):
        def send_head(self):
            password = self.headers["Authorization"] == f"Basic {b64encode(b'me:hunter2').decode()}"
            allowed = password and self.path.endswith("?token=hunter2")
            return super().send_head() if allowed else self.send_error(401)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        server.handle_error = lambda *_: None  # Readers hang up early.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:hunter2@127.0.0.1:{server.server_port}/{Path(file).name}?token=hunter2"
        server.shutdown()


def holding(secret, folder):
    return [one for one in Path(folder).rglob("*") if one.is_file() and secret in one.read_bytes()]


@pytest.mark.release
def test_credentials_in_an_address_are_stored_and_printed_nowhere(nawah, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(sample_corpora()["en"][0]) as address:
        printed = nawah(
            "run", "02", "--profile", "smoke", "--run-dir", "run", "--corpus", f"en={address}"
        )
    assert "hunter2" not in printed and (tmp_path / "run/report.html").is_file()
    assert not holding(b"hunter2", "run")


@pytest.mark.usefixtures("project")
def test_a_tasks_credentials_are_in_neither_its_name_nor_its_scores(nawah, capsys):
    command, model, _, _, *options, _ = commands()["evaluate"][0]
    with serving(home() / "tickets.csv") as address:
        printed = nawah(command, model, "--tasks", address, *options, "new/command")
        quick = DownstreamSettings(methods=["tfidf"])
        table = evaluate_encoder(model, address, quick, out=Path("new/call"))
    assert set(table.task) == {"tickets"} and not holding(b"withheld", "new")
    assert "hunter2" not in printed + capsys.readouterr().out and not holding(b"hunter2", "new")


def test_an_address_with_no_language_is_refused_without_its_password(nawah):
    printed = nawah("run", "--corpus", "https://me:hunter2@example.org/a?key=hunter2", status=2)
    assert "example.org/a" in printed and "hunter2" not in printed
