"""Taking one measurement: the server, the load, and the checks on what was read."""
