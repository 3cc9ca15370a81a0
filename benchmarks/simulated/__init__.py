"""Whole jobs in memory: the real tuner on a simulated Triton, under a clock that jumps over every wait."""
