"""Views of jobs and trials for people."""
