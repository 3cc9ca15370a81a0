"""A config's text, changed in place."""
