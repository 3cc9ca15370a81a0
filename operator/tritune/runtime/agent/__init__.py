"""The load agent: one for each server, which runs perf_analyzer and the probe against it, one order after another."""
