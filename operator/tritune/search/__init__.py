"""The search: a pure function of the space, the goal and the measurements so far. It does no I/O."""
