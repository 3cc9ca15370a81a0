"""A line for a sleeper's `on_call`, which fails every request whose tensors are not in shared memory."""

WITNESS = (
    # perf_analyzer keeps its data in the regions x_0_STEP, and Triton writes each answer into the region y.
    "import glob; regions = [open(path, 'rb').read() for path in glob.glob('/dev/shm/x_0_*')]; "
    "assert any(xs[0].tobytes() == data for data in regions), 'the input is in no region'; "
    "triton = open('/proc/%d/maps' % os.getppid()).read(); "
    "assert '/dev/shm/x_0_0' in triton and '/dev/shm/y' in triton, 'Triton has not mapped the regions'; "
    "answer = open('/dev/shm/y', 'rb').read(); self.seen = getattr(self, 'seen', 0) or answer in regions; "
    "assert self.seen or self.calls < 5, 'no answer was written to its region'"
)
