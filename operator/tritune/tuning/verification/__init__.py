"""The checks that a winner must pass."""
