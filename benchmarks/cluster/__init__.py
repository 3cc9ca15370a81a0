"""Benchmarks of the operator on the test cluster. Run `make cluster-up` first. Each exits 1 if it misses a target."""
