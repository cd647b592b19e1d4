"""Rule 5: what people share holds nothing private."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from nawah_lib.corpus.sample import sample_corpora


def test_credentials_in_an_address_are_stored_and_printed_nowhere(nawah, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sample_corpora()["en"][0], "en.jsonl")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    handler.func.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # Readers hang up early.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        corpus = f"en=http://me:hunter2@127.0.0.1:{server.server_port}/en.jsonl?token=hunter2"
        printed = nawah("run", "01", "--profile", "smoke", "--run-dir", "run", "--corpus", corpus)
        server.shutdown()
    assert "hunter2" not in printed and (tmp_path / "run/report.html").is_file()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
