"""Execute one notebook with papermill, in a kernel of this very interpreter."""

import json
import logging
import sys
from typing import Any

import papermill
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError

from nawah_lib.pipeline.executed import executed_path, write_executed
from nawah_lib.pipeline.plan import is_bench
from nawah_lib.pipeline.project import notebook_path
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import portable, project_root
from nawah_lib.runs.settings import StageSettings

DEAD_KERNEL = (
    "its kernel died, most often for lack of memory. "
    "Close other programs or ask for a smaller job, and run the same command again."
)


class NotebookError(InputError):
    """A notebook stopped before its end."""


class EncryptedKernel(AsyncKernelManager):
    """Encrypts the traffic to a kernel where that is possible; otherwise ipykernel warns."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if zmq.has("curve"):
            self.transport_encryption = "auto"


class _OwnKernel(EncryptedKernel):
    """Ignores the installed kernel specs, whose `python3` may be another environment's."""

    @property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
            env={"NAWAH_ROOT": str(project_root()).replace("$", "$$")},
            language="python",
            metadata={"supported_encryption": ["curve"]},
        )


def users_mistake(error: PapermillExecutionError) -> str | None:
    """Return the message if a notebook stopped at an `InputError`, which shows no traceback."""
    return error.evalue if list(error.traceback) == [f"Error: {error.evalue}"] else None


def execute(settings: StageSettings) -> None:
    """Run a stage's notebook with these settings, showing what it prints as it goes.

    The executed notebook is kept whatever happens; a failure raises `NotebookError`.
    """
    unfinished = executed_path(settings.folder, "unfinished")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    parameters: dict[str, Any] = {"run_dir": portable(settings.run_dir), "force": settings.force}
    # papermill would announce the dead kernel that we explain ourselves.
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        notebook = papermill.execute_notebook(
            _literal(str(notebook_path(settings.stage))),
            _literal(str(unfinished)),
            parameters | settings.recorded(),
            progress_bar=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            start_timeout=300,
            kernel_manager_class=_OwnKernel,
            resources={"metadata": {"path": str(project_root())}},
        )
    except DeadKernelError:
        cause = DEAD_KERNEL
    except PapermillExecutionError as error:
        cause = users_mistake(error) or (
            f"{error.ename}: {error.evalue} (the traceback is in {portable(unfinished)})"
        )
    else:
        write_executed(settings.folder, "bench" if is_bench(settings) else "finished", notebook)
        unfinished.unlink(missing_ok=True)
        return
    write_executed(settings.folder, "unfinished", json.loads(unfinished.read_bytes()), cause)
    raise NotebookError(f"{settings.stage} failed: {cause}")


def _literal(path: str) -> str:
    """papermill reads a path as a format string."""
    return path.replace("{", "{{").replace("}", "}}")
