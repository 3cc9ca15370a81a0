"""The two places where a run can happen: on Kubernetes, and as local processes and files."""
