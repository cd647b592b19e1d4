"""The processes that train one model together."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from nawah_lib.runs.errors import InputError, handling
from nawah_lib.runs.files import atomic_path

# The others wait while the first process builds upstream stages, scores tasks or saves.
_PATIENCE = timedelta(days=1)
_GRACE = 5.0  # Seconds in which the first process may end in good order after another has failed
_STORE, _READY = "NAWAH_STORE", "NAWAH_READY"


def rank() -> int:
    """Return this process's number. Only number 0 writes and speaks."""
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rank() -> int:
    """Return this process's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def broadcast(value: Any = None) -> Any:
    """Return the first process's `value` in every process."""
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def gather(value: Any) -> list[Any]:
    """Return every process's `value`, in every process."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def share(count: int) -> range:
    """Return which of `count` pieces of work are this process's."""
    return range(rank(), count, size())


@contextmanager
def _group(store: str | None, number: int, count: int) -> Iterator[None]:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store, _PATIENCE, count, number)
    try:
        yield
    finally:
        if dist.is_initialized():  # Not after an abort
            dist.destroy_process_group()


@contextmanager
def joined() -> Iterator[None]:
    """Join the processes that torchrun or `launched` started, if there are any."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    if count == 1 or dist.is_initialized():
        yield
        return
    if ready := os.environ.get(_READY):
        Path(ready).touch()
    with _group(os.environ.get(_STORE), int(os.environ["RANK"]), count):
        yield


def fail(message: str) -> NoReturn:
    """End a process that `launched` started, and leave the first one a message to show."""
    with atomic_path(Path(os.environ[_READY]).with_suffix(".error"), durable=False) as partial:
        partial.write_text(message, encoding="utf-8")
    os._exit(1)  # Leaving the group in good order would wait for the others.


def _failure(others: Sequence[subprocess.Popen], folder: Path) -> InputError | None:
    for number in range(1, len(others) + 1):
        if (path := folder / f"{number}.error").exists():
            return InputError(f"Process {number} failed: {path.read_text(encoding='utf-8')}")
    for number, process in enumerate(others, 1):
        if status := process.poll():
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
            hint = " The system may have run out of memory." * (status == -signal.SIGKILL)
            return InputError(
                f"Process {number} {how}, with status {status}.{hint} "
                "Run it again to go on from the last checkpoint."
            )
    return None


@contextmanager
def _watching(others: Sequence[subprocess.Popen], folder: Path) -> Iterator[None]:
    """Raise another process's failure in this one. NCCL would wait for it until its timeout."""
    over, found = threading.Event(), list[InputError]()
    in_main = threading.current_thread() is threading.main_thread()

    def interrupt(*_: object) -> None:
        raise found[0]

    def watch() -> None:
        while not (failure := _failure(others, folder)):
            if over.wait(0.2):
                return
        found.append(failure)
        if over.wait(1.0):  # This process may be about to raise the same error by itself.
            return
        for process in others:
            process.kill()
        if in_main:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
        if torch.cuda.is_initialized():  # It frees a thread that waits for a collective.
            threading.Thread(target=dist.distributed_c10d._abort_process_group, daemon=True).start()
        if not over.wait(_GRACE):
            print(f"Error: {failure}", file=sys.stderr, flush=True)
            time.sleep(0.5)  # A notebook's kernel sends its output from another thread.
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    with handling(signal.SIGUSR2, interrupt):
        watcher.start()
        try:
            yield
        except RuntimeError as error:  # gloo says only that a connection closed.
            time.sleep(0.3)
            if failure := found[0] if found else _failure(others, folder):
                raise failure from error
            raise
        finally:
            over.set()
            watcher.join()


def _await_start(process: subprocess.Popen, ready: Path) -> None:
    """Wait here for a process's imports: torch's own wait sees neither signals nor its death."""
    while not ready.exists():
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(0.05)
            raise InputError(
                f"Process {ready.name} ended with status {status} before it could train. "
                "See its error above, or set nproc to 1."
            )


@contextmanager
def launched(count: int, module: str, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Lead `count` processes on this machine: this one, and others that run `module`.

    Their standard input closes when this process ends, however it ends.
    """
    if count == 1 or dist.is_initialized():
        yield
        return
    threads = torch.get_num_threads()
    each = max(1, threads // count)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    others = []
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        common = {_STORE: store, "WORLD_SIZE": str(count), "OMP_NUM_THREADS": str(each)}
        common["PYTHONPATH"] = os.pathsep.join(sys.path)  # They import what this one can.
        try:
            for number in map(str, range(1, count)):
                environment = {**os.environ, **common, "RANK": number, "LOCAL_RANK": number}
                environment[_READY] = str(Path(folder, number))
                command = [sys.executable, "-m", module, *arguments]
                # In a session of their own, where Stop and Ctrl-C cannot end them unseen
                options: dict[str, Any] = {"stdin": subprocess.PIPE, "start_new_session": True}
                others.append(subprocess.Popen(command, env=environment, **options))
            for index, process in enumerate(others, 1):
                _await_start(process, Path(folder, str(index)))
            torch.set_num_threads(each)
            with _group(store, 0, count):
                try:
                    with _watching(others, Path(folder)):
                        yield
                except BaseException:
                    for process in others:  # Before they see the link break, and complain of it.
                        process.kill()
                    raise
        finally:
            torch.set_num_threads(threads)
            for process in others:
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=10)
                process.kill()
                process.wait()
