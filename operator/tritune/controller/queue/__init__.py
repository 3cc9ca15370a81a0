"""The queue for GPUs."""
