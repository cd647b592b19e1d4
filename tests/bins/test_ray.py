"""Ray runs in a process of its own, on loopback, and that process ends all that it started."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from threading import Event, Thread

import psutil
import pytest

from nawah_lib.bins import executors
from nawah_lib.bins.executors import private_ray
from nawah_lib.runs.errors import InputError
from tests.bins.encoding_runs import encode, make_tokenizer
from tests.corpus.files import jsonl, random_texts, write

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra named ray")


def busy_workers():
    time.sleep(0.01)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if is_busy(process):
                yield process


def is_busy(process):
    return "ray::encode_partition" in " ".join(process.cmdline())


def assert_private():
    """No server that reports usage runs, and every connection is on loopback."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            assert not any(word.endswith("dashboard.py") for word in process.cmdline())
            for connection in process.net_connections():
                for address in filter(None, (connection.laddr, connection.raddr)):
                    assert address.ip.endswith(("127.0.0.1", "::1")), (process, connection)


def sabotage(cluster, second, pieces, done):
    """Once both nodes have worked, kill a worker in mid-task, and later the second node."""
    nodes = set()
    while len(nodes) < 2 or len(list(pieces.rglob("*.piece"))) < 8:
        nodes |= {process.ppid() for process in busy_workers()}
    # A worker that has handed over its last piece is not missed, so it may take several.
    lost, warn = Event(), executors.warn
    executors.warn = lambda text: (lost.set(), warn(text))
    while not lost.is_set():
        for process in islice(busy_workers(), 1):
            with suppress(psutil.Error):
                process.kill()
            lost.wait(1)
    done.append("worker")
    while not any(
        p.ppid() == second.all_processes["raylet"][0].process.pid for p in busy_workers()
    ):
        pass
    cluster.remove_node(second, allow_graceful=False)
    done.append("node")


def two_nodes(folder):
    from ray.cluster_utils import Cluster

    tokenizer = make_tokenizer(folder / "tokenizer")
    corpus = write(folder / "huge.jsonl", jsonl(random_texts(3000)) * 60)
    values = {"piece_mb": 0.05, "deduplicate": False}
    _, wanted = encode(folder / "local", tokenizer, corpus, **values)
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    with private_ray():
        head = {"include_dashboard": False, "no_monitor": True, "_system_config": quick}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            second, done = cluster.add_node(), []
            on_ray = {"executor": "ray", "ray_address": cluster.address}
            Thread(
                target=sabotage, args=(cluster, second, folder / "ray", done), daemon=True
            ).start()
            encoded, files = encode(folder / "ray", tokenizer, corpus, **values, **on_ray)
            assert done == ["worker", "node"], done
            assert files == wanted and encoded.pieces > 64
            assert_private()
        finally:
            cluster.shutdown()


def own_cluster(folder):
    import ray

    tokenizer = make_tokenizer(folder / "tokenizer")
    corpus = write(folder / "a.jsonl", jsonl(random_texts(300) * 2))
    held_out = write(folder / "test.jsonl", jsonl(random_texts(300)[:20:4]))
    values = {"max_tokens": 5000, "deduplicate": True, "exclude": held_out, "workers": 1}
    shutdown = ray.shutdown
    ray.shutdown = lambda: (assert_private(), shutdown())
    _, files = encode(folder / "ray", tokenizer, corpus, executor="ray", **values)
    assert files == encode(folder / "local", tokenizer, corpus, **values)[1]
    assert not ray.is_initialized()
    ray.shutdown = shutdown
    with private_ray(), socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match=f"No Ray cluster answers at {address}"):
            encode(folder / "ray", tokenizer, corpus, executor="ray", ray_address=address)


@pytest.mark.release
@pytest.mark.parametrize("scenario", [two_nodes, own_cluster])
def test_ray_gives_the_local_bytes(tmp_path, scenario):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory() as short:  # A socket's path has a limit.
        variables |= {"RAY_TMPDIR": short, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        done = subprocess.run(
            [sys.executable, "-m", "tests.bins.test_ray", scenario.__name__, tmp_path],
            env=variables,
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("a Ray worker was lost" in done.stderr) == (scenario is two_nodes)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
