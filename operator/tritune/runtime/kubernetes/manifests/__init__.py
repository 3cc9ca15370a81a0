"""The pods and Jobs of a run, as plain data. No I/O."""
