"""Progress as whole lines, which read well in JupyterLab, a terminal and papermill's log."""

import time
import warnings
from typing import Self

# transformers imports tqdm, which in a notebook asks for widgets that these lines do not need.
warnings.filterwarnings("ignore", "IProgress not found")


def say(text: str) -> None:
    """Tell the user what is going on."""
    print(text, flush=True)


def duration(seconds: float) -> str:
    """Write a length of time in the unit that suits it."""
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


class Progress:
    """Report how far a job is and how long the rest will take, ever less often as it goes on."""

    def __init__(self, label: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self._first = done  # Work that an earlier run did says nothing of the speed.
        self._started = self._shown = time.perf_counter()
        self._spoke = False

    def advance(self, amount: int = 1, note: str = "") -> None:
        """Count more work as done."""
        self.done += amount
        now = time.perf_counter()
        elapsed = now - self._started
        if now - self._shown < min(60.0, max(3.0, elapsed / 5)) or self.done == self.total:
            return
        self._shown, self._spoke = now, True
        parts = [self._count()]
        if self.total and self._first < self.done < self.total:
            left = elapsed * (self.total - self.done) / (self.done - self._first)
            parts.append(f"{duration(left)} left")
        say(", ".join([*parts, note] if note else parts))

    def _count(self) -> str:
        of = f"/{self.total:,}" if self.total else ""
        return f"{self.label}: {self.done:,}{of} {self.unit}".rstrip()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._spoke:
            say(f"{self._count()} in {duration(time.perf_counter() - self._started)}")
