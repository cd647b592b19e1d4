"""Where partitions are encoded: in this process's threads, or as tasks on a Ray cluster."""

import importlib
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any

from nawah_lib.bins.pieces import Partition, Piece, PieceOptions, encode_partition
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.machine import cores

MAX_THREADS = 16  # By default. Each has an encoder of its own, and all share Python's lock.
RAY_RETRIES = 5  # For a task whose worker or node died
# The release series of Ray whose private names `private_ray` was checked with. pyproject.toml
# allows no other. Before raising it, read how Ray finds its address and starts its servers.
RAY_SERIES = "2.61"
_PRIVATE_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@dataclass(frozen=True)
class Executor:
    """Runs `encode_partition`. `workers` threads may each have one call running."""

    run: Callable[[Partition, int, int], Iterator[Piece]]
    workers: int
    stop: Event  # Set when no more pieces are wanted


@contextmanager
def local_executor(options: PieceOptions, workers: int) -> Iterator[Executor]:
    """Encode in the calling threads: parsers and encoders release Python's lock.

    Threads start at once, and none is left behind when the process is killed.
    """
    yield Executor(
        partial(encode_partition, options), workers or min(cores(), MAX_THREADS), Event()
    )


@contextmanager
def private_ray() -> Iterator[None]:
    """Make a Ray cluster that is started in the block keep to the loopback interface.

    Left alone, Ray listens on the machine's network address, which it finds by aiming a socket
    at a public DNS server. And with the dashboard and usage statistics both off, it still starts
    a server that asks the cloud providers' metadata services where it is; no option stops that.
    So this changes private names of Ray, and raises InputError where it cannot count on them.
    """
    version = importlib.import_module("ray").__version__
    try:
        if version.split(".")[:2] != RAY_SERIES.split("."):
            raise ImportError(f"only Ray {RAY_SERIES} was checked")
        constants = importlib.import_module("ray._private.ray_constants")
        node = importlib.import_module("ray._private.node").Node
        changes = [
            (constants, "ENABLE_RAY_CLUSTER", False),
            (node, "start_api_server", lambda *_, **__: None),
        ]
        originals = [getattr(owner, name) for owner, name, _ in changes]
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Ray {version} was not started, since Nawah cannot keep it from contacting other "
            f"machines ({error}). Install ray=={RAY_SERIES}.*, set executor to local, or start a "
            "cluster yourself and give its ray_address."
        ) from None
    with ExitStack() as undo:
        for (owner, name, value), original in zip(changes, originals, strict=True):
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, value)
        undo.callback(
            os.environ.update, {n: os.environ[n] for n in _PRIVATE_VARIABLES if n in os.environ}
        )
        for name, text in _PRIVATE_VARIABLES.items():
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = text
        yield


@contextmanager
def ray_executor(options: PieceOptions, workers: int, address: str) -> Iterator[Executor]:
    """Run tasks on the cluster at `address` or `$RAY_ADDRESS`, else on a new one on this machine.

    A connection that this process already has is used as it is. Workers read the corpus and
    send pieces back, so they need not see the run's folder, and cannot write to it.
    """
    import ray

    address = address or os.environ.get("RAY_ADDRESS", "")
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(stack, address, workers)
        nodes = sum(node["Alive"] for node in ray.nodes())
        workers = workers or max(int(ray.cluster_resources().get("CPU", 0)), 1)
        say(f"Ray: {nodes} node{'s' * (nodes > 1)}, {workers} worker{'s' * (workers > 1)}.")
        # Ray's own retry would start a task again from its first piece, and replaying a stream
        # after a node's death can abort the driver.
        remote = ray.remote(num_cpus=1, max_retries=0, scheduling_strategy="SPREAD")
        stop = Event()
        yield Executor(
            partial(_on_ray, remote(encode_partition), ray.put(options), stop), workers, stop
        )


def _connect(stack: ExitStack, address: str, workers: int) -> None:
    import ray

    if address.startswith("ray://"):
        raise InputError(
            f"ray_address is {address}, but Ray Client cannot stream pieces back. "
            "Run on a node of the cluster, and give auto or the head's HOST:PORT."
        )
    if not address or address == "local":
        stack.enter_context(private_ray())
        ray.init(
            "local",
            num_cpus=workers or cores(),
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
        return
    try:
        _probe(address)
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({str(error).splitlines()[0]}). Start one with "
            "`ray start --head`, or leave ray_address empty to use this machine."
        ) from None


def _probe(address: str) -> None:
    """Raise OSError if nothing listens at HOST:PORT; Ray would keep trying for minutes."""
    import ray

    host, _, port = address.rpartition(":")
    if not port.isdigit():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
    except OSError:
        if host not in ("localhost", "127.0.0.1"):
            raise
        # To Ray these names mean the machine's network address, where a head may listen alone.
        socket.create_connection((ray.util.get_node_ip_address(), int(port)), timeout=20).close()


def _on_ray(
    function: Any, options: Any, stop: Event, partition: Partition, skip: int, budget: int
) -> Iterator[Piece]:
    """Yield a partition's pieces from the cluster, resuming after the last if its worker dies."""
    from ray.exceptions import RayError, RayTaskError

    for retries in reversed(range(RAY_RETRIES + 1)):
        try:
            for piece in _fetch(function.remote(options, partition, skip, budget), stop):
                skip, budget = skip + piece.records, budget - len(piece.tokens)
                yield piece
            return
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, InputError):
                raise InputError(f"On a Ray worker: {cause}") from None
            what = f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}"
            if isinstance(error, RayTaskError) or not retries:
                raise InputError(
                    f"{partition[0].location}: its Ray task failed ({what}). Check that every node "
                    "has this release of Nawah and enough memory, then run the same command "
                    "again; finished work is kept."
                ) from error
            warn(f"{partition[0].location}: a Ray worker was lost. Its task resumes elsewhere.")


def _fetch(stream: Any, stop: Event) -> Iterator[Piece]:
    import ray

    try:
        while not stop.is_set():
            if ray.wait([stream], timeout=0.2)[0]:
                if (reference := next(stream, None)) is None:
                    return
                yield ray.get(reference)
    finally:
        if not ray.wait([stream.completed()], timeout=0.2)[0]:
            ray.cancel(stream)
