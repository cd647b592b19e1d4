"""One of the further processes that `nproc` starts, with `python -m`."""

import os
import signal
import threading

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.stages.pretrain.launch import follow
from nawah_lib.training import world


def _end_with_the_leader() -> None:
    os.read(0, 1)  # Returns when the first process closes the pipe, or dies.
    os._exit(0)


def main() -> None:
    """Train beside the first process, which reports what they both run into."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_leader, daemon=True).start()
    with world.joined():
        try:
            follow()
        except InputError as error:
            warn(f"Process {world.rank()} stopped: {error}")


if __name__ == "__main__":
    main()
