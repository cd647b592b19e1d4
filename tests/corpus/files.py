"""One set of documents, written in each format by the format's usual writer."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

TEXTS = [
    "ذهب الولد إلى المدرسة، ثم عاد.",
    '"Quoted," she said; then [she] {left}\\',
    "وَالْكِتَابُ <mask> على الطاولة </s>",
    "a line\u2028separator, a form\x0cfeed and a next\x85line 👩\u200d🔬",
    "\u200d",
]
LONG_TEXTS = [*TEXTS, 'two\n\nparagraphs,\ta tab and "quotes"\nat the end']
WORDS = np.array(["كتاب", "المدرسة", "وَقَالَ", "في", "the", "river", "2024", "،", ".", "It's"])
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def random_texts(count, seed=0, words=30):
    rng = np.random.default_rng(seed)
    return [
        f"{number} " + " ".join(rng.choice(WORDS, rng.integers(1, words)))
        for number in range(count)
    ]


def jsonl(texts, key="text"):
    rows = [json.dumps({"id": n, key: text}, ensure_ascii=False) for n, text in enumerate(texts)]
    return "".join(row + "\n" for row in rows)


def array(texts, key="text", indent=None):
    rows = [{"id": [n, {"a": "]"}], key: text} for n, text in enumerate(texts)]
    return json.dumps(rows, ensure_ascii=False, indent=indent)


def table(texts, key="text", separator=","):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n")
    writer.writerows([("id", key), *enumerate(texts)])
    return out.getvalue()


def parquet(texts, key="text", rows=2):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), key: texts}), out, row_group_size=rows)
    return out.getvalue()


def lines(texts, key=None):
    return "".join(text + "\n" for text in texts)


TEXT_WRITERS = {
    "jsonl": jsonl,
    "json": array,
    "csv": table,
    "tsv": lambda texts, key="text": table(texts, key, "\t"),
    "txt": lines,
}


def arrow(texts):
    """Write Arrow's stream format, as `save_to_disk` does."""
    out, rows = io.BytesIO(), pa.table({"id": range(len(texts)), "text": texts})
    with pa.ipc.new_stream(out, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=4)
    return out.getvalue()


def feather(texts):
    out = io.BytesIO()
    with pa.ipc.new_file(out, pa.schema({"text": pa.large_string()})) as writer:
        writer.write_table(pa.table({"text": pa.array(texts, pa.large_string())}), max_chunksize=4)
    return out.getvalue()


def wiki(texts):
    return "".join(
        f'<doc id="{n}" url="?curid={n}" title="Topic {n}">\nTopic {n}\n\n{text}\n\n</doc>\n'
        for n, text in enumerate(texts)
    ).encode()


def wet(texts, packed=False, kind="conversion"):
    from warcio.warcwriter import WARCWriter

    writer = WARCWriter(out := io.BytesIO(), gzip=packed)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "a test"}))
    for text in texts:
        payload = io.BytesIO(f"{text}\n".encode())
        writer.write_record(writer.create_warc_record("urn:page", kind, payload))
    return out.getvalue()


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return out.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def _halves(texts):
    return {"a.jsonl": jsonl(texts[:3]).encode(), "b.csv": table(texts[3:]).encode()}


CONTAINERS = {
    "a.arrow": arrow,
    "a.feather": feather,
    "wiki_00": wiki,
    "a.warc.wet": wet,
    "a.zip": lambda texts: zipped(_halves(texts)),
    "a.tar": lambda texts: tarred(_halves(texts)),
    "a.tgz": lambda texts: gzip.compress(tarred(_halves(texts))),
}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return str(path)


@contextmanager
def serve(files, ranges=True, sent=None):
    """Serve path -> bytes on loopback. Yields its address, and a list of mishaps to stage.

    Each GET takes the next mishap: a status to answer with, or "drop" to hang up half-way.
    The list `sent` gains the size of each body.
    """
    mishaps = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(False)

        def do_GET(self):
            self.answer(True)

        def answer(self, with_body):
            data = files.get(self.path.split("?")[0])
            mishap = mishaps[0] if mishaps else None
            if isinstance(mishap, int):
                return self.send_error(mishaps.pop(0))
            if data is None:
                return self.send_error(404)
            asked = ranges and re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            self.send_response(206 if asked else 200)
            if asked:
                data = data[int(asked[1]) : int(asked[2] or len(data)) + 1]
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if with_body and mishap == "drop" and len(data) > 100:
                mishaps.pop(0)
                data = data[: len(data) // 2]
            if with_body and sent is not None:
                sent.append(len(data))
            return self.wfile.write(data) if with_body else None

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # Clients hang up when they have read enough.
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", mishaps
    finally:
        server.shutdown()
        server.server_close()
