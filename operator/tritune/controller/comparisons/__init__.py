"""Running ProfileComparisons."""
