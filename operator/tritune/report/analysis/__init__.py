"""What the stored resources say: the configs in order, their bottlenecks and a run's progress."""
