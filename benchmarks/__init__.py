"""Timings of Nawah beside its baselines. Run one with `python -m benchmarks.NAME`."""
