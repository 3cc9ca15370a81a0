"""The search for the request rate that one config sustains."""
