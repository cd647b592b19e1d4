"""Time the steps of several jobs against each other."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

from nawah_lib.training.devices import wait_for
from nawah_lib.training.job import Job
from nawah_lib.training.loop import Stepper

_STEPS_IN_A_ROW = 8


def step_seconds(jobs: Mapping[str, Job], steps: list[int]) -> dict[str, list[float]]:
    """Time `steps` of each job, in turns, so that a busy machine slows all of them alike.

    The jobs first take the last and the first of these steps untimed, which compiles what they
    need. They are left partly trained. Where steps are read ahead, as on a GPU, that works only in
    their order, so each time is the mean of a few steps in a row, after one that is not timed.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        steppers = {name: stack.enter_context(Stepper(job)) for name, job in jobs.items()}
        for step in [steps[-1], steps[0], *steps]:
            for name, stepper in steppers.items():
                stepper.job.model.train()
                timed, last = range(step, step + 1), stepper.job.steps
                if stepper.reads_ahead and last > 1:
                    first = max(0, min(step, last - 1 - _STEPS_IN_A_ROW))
                    stepper.run(first)
                    wait_for(stepper.job.device)
                    timed = range(first + 1, min(last, first + 1 + _STEPS_IN_A_ROW))
                started = time.perf_counter()
                for one in timed:
                    stepper.run(one)
                wait_for(stepper.job.device)
                seconds[name].append((time.perf_counter() - started) / len(timed))
    return {name: times[2:] for name, times in seconds.items()}
