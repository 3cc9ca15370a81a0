"""One operator with many busy servers, on a simulated cluster."""

import os

# As the chart sets it. It is read when NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
