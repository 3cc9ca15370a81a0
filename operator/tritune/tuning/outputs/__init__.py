"""Comparing the answers of two configs."""
