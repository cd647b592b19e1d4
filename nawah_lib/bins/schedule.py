"""Run a language's tasks ahead of time, keep their pieces, and hand these over in order."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

from nawah_lib.bins.executors import Executor
from nawah_lib.bins.pieces import Piece, Task
from nawah_lib.runs.errors import InputError

Report = Callable[[int, int, bool], None]
"""Told of each piece: its tokens, its share of the input in bytes, and whether it was reused."""


class Schedule:
    """The tasks of one language. They start when it is made."""

    def __init__(
        self,
        tasks: Iterator[Task],
        folder: Path,
        executor: Executor,
        pool: ThreadPoolExecutor,
        max_tokens: int,
        report: Report,
    ) -> None:
        self._tasks = enumerate(tasks)
        self._folder, self._executor, self._pool, self._report = folder, executor, pool, report
        self._budget = max_tokens or sys.maxsize
        # Work past `max_tokens` is wasted, so with a limit only a few tasks run ahead.
        self._ahead = executor.workers + 1 if max_tokens else 64 * executor.workers
        self._running: deque[tuple[int, Task, Future[int]]] = deque()
        self._wanted = True
        self._submit()

    def _submit(self) -> None:
        for number, task in islice(self._tasks, self._ahead - len(self._running)):
            self._running.append((number, task, self._pool.submit(self._work, number, task, 0)))

    def _path(self, number: int, part: int) -> Path:
        return self._folder / f"{number:06d}-{part:05d}.piece"

    def _work(self, number: int, task: Task, known: int) -> int:
        """Make sure that a task has a budget's worth of pieces after its first `known`.

        Returns how many it has. Those that an earlier run saved are not made again.
        """
        parts = records = tokens = 0
        unreported = sum(span.text_size for span in task)

        def enough(piece: Piece, reused: bool) -> bool:
            nonlocal parts, records, tokens, unreported
            share = unreported if piece.last else min(int(piece.sizes.sum()), unreported)
            parts, records, unreported = parts + 1, records + piece.records, unreported - share
            if parts > known:
                tokens += len(piece.tokens)
                self._report(len(piece.tokens), share, reused)
            return piece.last or tokens >= self._budget or not self._goes_on()

        if not self._goes_on():
            return 0
        while saved := Piece.load(self._path(number, parts)):
            if enough(saved, True):
                return parts
        for piece in self._executor.run(task, records, self._budget - tokens):
            piece.save(self._path(number, parts))
            if enough(piece, False):
                break
        return parts

    def _goes_on(self) -> bool:
        return self._wanted and not self._executor.stop.is_set()

    def __iter__(self) -> Iterator[tuple[Task, Piece]]:
        while self._running:
            number, task, future = self._running.popleft()
            ready = future.result()
            for part in count():
                if part == ready:  # Duplicates were removed, so the budget did not suffice.
                    ready = self._pool.submit(self._work, number, task, part).result()
                path = self._path(number, part)
                if (piece := Piece.load(path)) is None:
                    raise InputError(f"{path}: it changed while in use. Run the command again.")
                yield task, piece
                if piece.last:
                    break
            self._submit()

    def close(self) -> None:
        """Give up the tasks that are no longer needed."""
        self._wanted = False
