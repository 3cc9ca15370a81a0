"""NVIDIA's perf_analyzer as a load generator."""
