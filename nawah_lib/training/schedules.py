"""Learning-rate schedules, as fractions of the peak. Steps count from 0."""

import math


def warmup_cosine(step: int, steps: int, warmup: int) -> float:
    """Rise from 0 over `warmup` steps, then follow half a cosine to 0."""
    if step < warmup:
        return step / warmup
    return 0.5 * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup)))


def warmup_hold_decay(step: int, steps: int, warmup: int, decay_fraction: float) -> float:
    """Rise over `warmup` steps, hold, and fall linearly over the last `decay_fraction`."""
    return min(1.0, (step + 1) / (warmup + 1), (steps - step) / max(1.0, decay_fraction * steps))
