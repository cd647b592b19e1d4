"""Start the processes that train together, or join torchrun's, and give them their work."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from nawah_lib.runs.errors import InputError, Stopped, handling
from nawah_lib.runs.files import atomic_path
from nawah_lib.training import world

# The workers wait while rank 0 builds upstream stages, scores tasks or saves.
_PATIENCE = timedelta(days=1)
_GRACE = 5.0  # Seconds in which rank 0 may end in good order after a worker has failed


def _join(store: Path | None, rank: int, count: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store.as_uri() if store else None, _PATIENCE, count, rank)


def _leave() -> None:
    if dist.is_initialized():  # Not after an abort
        dist.destroy_process_group()


def _worker_loop() -> None:
    """Call each pickled function that rank 0 sends, until it sends None."""
    while task := world.broadcast():
        pickle.loads(task)()


def under_torchrun(main: Callable[[], None]) -> None:
    """Call `main` in rank 0 of torchrun's processes. The others serve as its `workers`."""
    _join(None, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        if world.rank():
            _worker_loop()
        else:
            main()
            world.broadcast(None)
    finally:
        _leave()


@contextmanager
def workers(count: int, task: bytes) -> Iterator[None]:
    """Have all processes but this one call `task`, a pickled function, while the block runs.

    They are torchrun's, or else `count - 1` new ones on this machine, which end with the block or
    with this process. The failure of one of those is raised here.
    """
    if count == 1 or world.size() > 1:
        world.broadcast(task)
        yield
        return
    threads = torch.get_num_threads()
    each = max(1, threads // count)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        others = _start(count, folder, each)
        try:
            # Wait here for their imports: torch's own wait sees neither signals nor a death.
            while len(list(folder.glob("*.ready"))) < len(others):
                if failure := _failure(others, folder):
                    raise failure
                time.sleep(0.05)
            torch.set_num_threads(each)
            _join(folder / "store", 0, count)
            with _watching(others, folder):
                world.broadcast(task)
                yield
                world.broadcast(None)
        except BaseException:
            for process in others:  # Before they see the link break, and complain of it.
                process.kill()
            raise
        finally:
            _leave()
            torch.set_num_threads(threads)
            for process in others:
                process.join(10)
                process.kill()


def _start(count: int, folder: Path, threads: int) -> list[BaseProcess]:
    # A spawned process would otherwise run the user's script again, from its first line.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        # They inherit this, so Ctrl-C cannot end them unseen while they import.
        with handling(signal.SIGINT, signal.SIG_IGN):  # type: ignore[arg-type]
            return start_processes(_work, (count, folder, threads), count - 1, join=False).processes
    finally:
        sys.modules["__main__"] = main


def _work(index: int, count: int, folder: Path, threads: int) -> None:
    """Be one of the processes that `workers` starts, and leave any error for rank 0 to show."""

    def end_with_rank_0() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    threading.Thread(target=end_with_rank_0, daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    rank = index + 1
    os.environ.update(WORLD_SIZE=str(count), RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(threads)
    (folder / f"{rank}.ready").touch()
    try:
        _join(folder / "store", rank, count)
        with suppress(Stopped):
            _worker_loop()
        _leave()
    except Exception as error:  # A user's function may raise anything.
        message = str(error) if isinstance(error, InputError) else traceback.format_exc().strip()
        with atomic_path(folder / f"{rank}.error", durable=False) as partial:
            partial.write_text(message, encoding="utf-8")
        os._exit(1)  # Leaving the group in good order would wait for the others.


def _failure(others: Sequence[BaseProcess], folder: Path) -> InputError | None:
    for path in sorted(folder.glob("[0-9]*.error"), key=lambda path: path.stat().st_mtime_ns):
        return InputError(f"Process {path.stem} failed: {path.read_text(encoding='utf-8')}")
    for rank, process in enumerate(others, 1):
        if status := process.exitcode:
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else "failed"
            hint = " The system may have run out of memory." * (status == -signal.SIGKILL)
            return InputError(
                f"Process {rank} {how}, with status {status}.{hint} "
                "Run it again to resume from the last checkpoint, or set nproc to 1."
            )
    return None


@contextmanager
def _watching(others: Sequence[BaseProcess], folder: Path) -> Iterator[None]:
    """Raise a worker's failure in this process. NCCL would wait for it until its timeout."""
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
