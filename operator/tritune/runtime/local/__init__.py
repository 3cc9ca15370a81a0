"""Servers as processes, and trials as files."""
