"""Megatron .bin/.idx datasets: write, read, split, merge and verify."""
