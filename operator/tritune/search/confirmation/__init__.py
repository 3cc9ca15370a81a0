"""Measuring the winner and the baseline again, and the verdict that follows."""
