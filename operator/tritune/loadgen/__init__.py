"""Load generators: programs that send requests to Triton and time the answers."""
