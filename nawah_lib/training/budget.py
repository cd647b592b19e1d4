"""Turn a budget of time into a number of steps."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable

from nawah_lib.training import world
from nawah_lib.training.devices import wait_for
from nawah_lib.training.job import Job
from nawah_lib.training.stepper import Stepper

_LONGEST_TRIAL = 20.0  # Seconds


def steps_within(job: Job, seconds: float, kind: Callable[[int], Hashable] = lambda _: 0) -> int:
    """Return how many steps of a schedule like this job's fit in `seconds`. It spoils the job.

    Steps of one `kind` cost the same. Each kind is timed apart, and weighted by its share.
    """
    kinds = defaultdict(list)
    for step in range(job.steps):
        kinds[kind(step)].append(step)
    trial, mean = min(_LONGEST_TRIAL, max(1.0, seconds / 10)), 0.0
    job.model.train()
    with Stepper(job) as stepper:

        def timed(steps: list[int], count: int) -> float:
            started = time.perf_counter()
            for number in range(count):
                stepper.run(steps[number % len(steps)])
            wait_for(job.device)
            return world.share((time.perf_counter() - started) / count)

        for steps in kinds.values():
            share = len(steps) / job.steps
            timed(steps, 1)  # It builds kernels for new shapes.
            each = timed(steps, 1)
            if (count := int(trial * share / each)) > 1:
                each = timed(steps, count)
            mean += share * each
    return max(1, int(seconds / mean))
