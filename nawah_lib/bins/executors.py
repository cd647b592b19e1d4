"""Where partitions are encoded: in this process's threads, or as tasks on a Ray cluster."""

import os
import socket
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from logging import ERROR
from threading import Event
from typing import Any, NamedTuple

from nawah_lib.bins.pieces import Partition, Piece, PieceOptions, encode_partition
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.machine import cores

MAX_THREADS = 16  # By default. Each has an encoder of its own, and all share Python's lock.
RAY_RETRIES = 5  # For a task whose worker or node died
# The release series of Ray whose private names `private_ray` was checked with. pyproject.toml
# allows no other. Before raising it, read how Ray finds its address and starts its servers.
RAY_SERIES = "2.61"


class Executor(NamedTuple):
    """`workers` threads may each `run(partition, skip, share, stop)`, as `encode_partition`.

    Close what it returns while the executor is open. Left to the garbage collector, it would call
    Ray after the shutdown, which starts a new cluster in whichever thread is running.
    """

    run: Callable[[Partition, int, float | None, Event], Generator[Piece, None, None]]
    workers: int


@contextmanager
def open_executor(options: PieceOptions, workers: int, address: str | None) -> Iterator[Executor]:
    """Encode in the calling threads if `address` is None, and otherwise on Ray.

    That is the cluster that this process is connected to, else the one at `address` or
    `$RAY_ADDRESS`, else a new one. Its workers send their pieces back, and write no file.
    """
    if address is None:  # Parsers and encoders release Python's lock, so threads are enough.
        workers = workers or min(cores(), MAX_THREADS)
        yield Executor(lambda *task: encode_partition(options, *task[:-1]), workers)
        return
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if (address := address or os.environ.get("RAY_ADDRESS") or "local") == "local":
                stack.enter_context(private_ray())
                cpus = workers or cores()
                ray.init(address, num_cpus=cpus, include_dashboard=False, logging_level=ERROR)
            else:
                _connect(address)
        workers = workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)
        say(f"Encoding on Ray, {workers} partitions at a time.")
        # Ray's own retry would start a task again from its first piece, and replaying a stream
        # after a node's death can abort the driver.
        task = ray.remote(num_cpus=1, max_retries=0, scheduling_strategy="SPREAD")(encode_partition)
        yield Executor(partial(_on_ray, partial(task.remote, ray.put(options))), workers)


@contextmanager
def private_ray() -> Iterator[None]:
    """Make a Ray cluster that is started in the block keep to the loopback interface.

    Left alone, Ray listens on the machine's network address, which it finds by aiming a socket
    at a public DNS server. And with the dashboard and usage statistics both off, it still starts
    a server that asks the cloud providers' metadata services where it is; no option stops that.
    So this changes private names of Ray, and raises InputError where it cannot count on them.
    """
    from unittest.mock import patch

    import ray

    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with patch.dict(os.environ, variables), ExitStack() as undo:
        try:
            if not ray.__version__.startswith(f"{RAY_SERIES}."):
                raise ImportError(f"only Ray {RAY_SERIES} was checked")
            undo.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            undo.enter_context(patch("ray._private.node.Node.start_api_server", return_value=None))
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"Ray {ray.__version__} was not started, since Nawah cannot keep it from "
                f"contacting other machines ({error}). Install ray=={RAY_SERIES}.*, set executor "
                "to local, or start a cluster yourself and give its ray_address."
            ) from None
        yield


def _connect(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if address.startswith("ray://"):
            raise ValueError("Ray Client cannot stream pieces back")
        if port.isdigit():  # If nothing listens there, Ray would keep trying for minutes.
            # To Ray these names mean the machine's network address, where a head may listen alone.
            if host in ("localhost", "127.0.0.1") and not _listens(host, port):
                host = ray.util.get_node_ip_address()
            if not _listens(host, port):
                raise ConnectionError("nothing listens there")
        ray.init(address, logging_level=ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({str(error).splitlines()[0]}). On one of its "
            "nodes, give auto or the head's HOST:PORT; or leave ray_address empty for this machine."
        ) from None


def _listens(host: str, port: str) -> bool:
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except OSError:
        return False
    return True


def _on_ray(
    start: Any, partition: Partition, skip: int, share: float | None, stop: Event
) -> Generator[Piece, None, None]:
    """Yield a partition's pieces from the cluster, resuming after the last if its worker dies."""
    import ray

    for retries in reversed(range(RAY_RETRIES + 1)):
        stream = start(partition, skip, share)
        try:
            while not stop.is_set():
                if ray.wait([stream], timeout=0.2)[0]:
                    piece = ray.get(next(stream))
                    skip += len(piece.lengths)
                    yield piece
            raise CancelledError
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or not retries:
                cause = " ".join(str(getattr(error, "cause", error)).split())[:500]
                raise InputError(
                    f"{partition[0].location}: its Ray task failed ({cause}). Every node needs the "
                    "corpus, enough memory and this release of Nawah. Finished work is kept."
                ) from error
            warn(f"{partition[0].location}: a Ray worker was lost. Its task resumes elsewhere.")
        finally:
            if not ray.wait([stream.completed()], timeout=0.2)[0]:
                ray.cancel(stream)
