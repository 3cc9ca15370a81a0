"""Turns what the user says about inputs into perf_analyzer's data file."""
