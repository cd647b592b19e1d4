"""Execute one notebook with papermill, in a kernel of this very interpreter."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import papermill
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError
from papermill.iorw import papermill_io

from nawah_lib.pipeline.executed import Kind, executed_path, write_executed
from nawah_lib.pipeline.plan import is_bench
from nawah_lib.pipeline.project import notebook_path, user_defaults
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.code import headless
from nawah_lib.runs.errors import RESUMES, InputError, ProtectedError, Stopped, handling
from nawah_lib.runs.files import portable, project_root
from nawah_lib.runs.privacy import map_texts
from nawah_lib.runs.settings import StageSettings

DEAD_KERNEL = (
    "its kernel died, most often for lack of memory. "
    "Close other programs or ask for a smaller job, and run the same command again."
)
# A kernel ignores an interrupt for this long after it was sent a cell. A signal that is repeated
# within it counts once, since `timeout` and some terminals send two.
_GRACE_S = 1.0


class NotebookError(InputError):
    """A notebook stopped before its end. `raised` names the exception, if a cell raised one."""

    def __init__(self, message: str, raised: str = "") -> None:
        super().__init__(message)
        self.raised = raised


class _OwnKernel(AsyncKernelManager):
    """Ignores the installed kernel specs, whose `python3` may be another environment's."""

    @property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
            env={
                "NAWAH_ROOT": str(project_root()).replace("$", "$$"),
                "PYDEVD_DISABLE_FILE_VALIDATION": "1",  # ipykernel 6 would warn about debugging.
            },
            language="python",
            metadata={"supported_encryption": ["curve"]},
        )


class _Stop:
    """Passes Ctrl-C and SIGTERM on to the running cell. A second Ctrl-C kills the kernel."""

    def __init__(self) -> None:
        self.kernel: AsyncKernelManager | None = None
        self.asked_at = 0.0
        self.cell_sent_at = 0.0  # Zero between cells
        self._interrupt = threading.Timer(0, self._send, [signal.SIGINT])

    def on_signal(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if not self.asked_at:
            self.asked_at = now
            if self.cell_sent_at:
                self._interrupt.interval = self.cell_sent_at + _GRACE_S - now
                self._interrupt.start()
        elif number == signal.SIGINT and now - self.asked_at > _GRACE_S:
            self._send(signal.SIGKILL)

    def before_cell(self, **_: object) -> None:
        self.cell_sent_at = time.monotonic()
        if self.asked_at:
            self.after_cell()
            raise NotebookError("It was stopped.")

    def after_cell(self, **_: object) -> None:
        self.cell_sent_at = 0.0
        if self.asked_at:
            self._interrupt.cancel()

    def _send(self, number: int) -> None:
        # A kernel leads a process group of its own, which the terminal's Ctrl-C does not reach.
        if group := getattr(self.kernel and self.kernel.provisioner, "pgid", None):
            with suppress(ProcessLookupError):
                os.killpg(group, number)


def _redacting(stream: TextIO) -> Any:
    """Return a stream that shows what a cell prints, without credentials."""
    return SimpleNamespace(write=lambda text: stream.write(redact(text)), flush=stream.flush)


@contextmanager
def _redacted_saves() -> Iterator[None]:
    """papermill saves the notebook after each cell, with its parameters and tracebacks."""
    write = papermill_io.write

    def write_redacted(text: str, *arguments: Any) -> Any:
        notebook = map_texts(redact, json.loads(text))
        return write(json.dumps(notebook, indent=1, ensure_ascii=False), *arguments)

    papermill_io.write = write_redacted
    try:
        yield
    finally:
        papermill_io.write = write


def execute_notebook(
    *paths: str, kernel_class: type[AsyncKernelManager] = AsyncKernelManager, **options: Any
) -> Any:
    """Call papermill's `execute_notebook` so that it can be stopped, and keeps no credentials.

    Ctrl-C or SIGTERM interrupts the kernel, waits for as long as it takes to save, ends it, and
    raises `Stopped`.
    """
    stop, source = _Stop(), str(paths[0] if paths else options["input_path"])

    class Kernel(kernel_class):  # type: ignore[valid-type, misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options)
            stop.kernel = self
            if zmq.has("curve"):  # Without encryption, ipykernel warns.
                self.transport_encryption = "auto"

        async def _async_interrupt_kernel(self) -> None:
            # Shutting down interrupts first, which a kernel that is just ending a cell would log.
            if stop.cell_sent_at:
                await super()._async_interrupt_kernel()

    for name in ("stdout_file", "stderr_file"):
        options[name] = options.get(name) and _redacting(options[name])
    try:
        with (
            handling(signal.SIGINT, stop.on_signal),
            handling(signal.SIGTERM, stop.on_signal),
            headless(Path(source.replace("{{", "{").replace("}}", "}"))),
            _redacted_saves(),
        ):
            notebook = papermill.execute_notebook(
                *paths,
                kernel_manager_class=Kernel,
                on_cell_execute=stop.before_cell,
                on_cell_executed=stop.after_cell,
                **options,
            )
    except Exception as error:
        cell_error = error.ename if isinstance(error, PapermillExecutionError) else ""
        if cell_error == Stopped.__name__:
            raise Stopped(error.evalue) from None  # type: ignore[attr-defined]
        if not stop.asked_at and cell_error != KeyboardInterrupt.__name__:
            raise
        raise Stopped(RESUMES) from None
    finally:
        stop.after_cell()
    if stop.asked_at:
        raise Stopped(RESUMES)
    return notebook


def execute(settings: StageSettings) -> None:
    """Run a stage's notebook with these settings, showing what it prints as it goes.

    The executed notebook is kept whatever happens; a failure raises `NotebookError`, and Ctrl-C or
    SIGTERM `Stopped`.
    """
    live: dict[str, Any] = {}  # Gets the `notebook` that papermill fills in, once a kernel is up
    kind: Kind = "unfinished"
    cause = raised = ""
    # papermill would announce the dead kernel that we explain ourselves.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        execute_notebook(
            # papermill reads a path as a format string.
            str(notebook_path(settings.stage)).replace("{", "{{").replace("}", "}}"),
            output_path=None,  # It would save the notebook twice for each cell.
            on_notebook_start=live.update,
            parameters=_injected(settings),
            progress_bar=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            start_timeout=300,
            kernel_class=_OwnKernel,
            resources={"metadata": {"path": str(project_root())}},
        )
        kind = "bench" if is_bench(settings) else "finished"
    except DeadKernelError:
        cause = DEAD_KERNEL
    except PapermillExecutionError as error:
        cause, raised = error.evalue, error.ename
        if list(error.traceback) != [f"Error: {cause}"]:  # An `InputError` shows no traceback.
            where = portable(executed_path(settings.folder, kind))
            cause = f"{raised}: {cause} (the traceback is in {where})"
    finally:
        if live:
            write_executed(settings.folder, kind, live["notebook"], cause, settings.user_parameters)
    if kind == "unfinished":
        message = f"{settings.stage} failed: {cause}"
        is_refusal = raised == ProtectedError.__name__
        raise ProtectedError(message) if is_refusal else NotebookError(message, raised)


def _injected(settings: StageSettings) -> dict[str, Any]:
    """Return the values that papermill sets after the parameters cell."""
    values = {"run_dir": portable(settings.run_dir), "force": settings.force}
    declared = user_defaults(settings.stage)
    # A user's value that the cell sets itself stays as written: papermill turns tuples into lists.
    skipped = {n for n, v in settings.user_parameters.items() if declared.get(n, v) == v}
    return values | {n: v for n, v in settings.parameters().items() if n not in skipped}
