"""From a job and its served models to a problem that can be searched."""
