"""Keeping a job for each Deployment that a ProfilePolicy selects."""
