"""Servers as pods, loads as Jobs, metrics through Prometheus, and records as resources."""
