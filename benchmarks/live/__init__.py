"""Benchmarks on real Triton. Run them on a quiet machine."""
