"""One operator with many busy servers, on a simulated cluster."""
