"""Runs in a pod: bursts of four requests of mixed sizes. It prints a line for each burst, and for each failure."""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

ROWS = (1, 1, 2, 4)
BURSTS_A_SECOND = 4


def body(rows):
    return json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [rows, 4], "data": [0.5] * (4 * rows)}]})


def send(rows):
    try:
        urllib.request.urlopen(sys.argv[1], body(rows).encode(), timeout=20).read()
    except OSError as error:
        print("failed", error, flush=True)


if __name__ == "__main__":
    with ThreadPoolExecutor(64) as pool:
        while True:
            time.sleep(-time.time() % (1 / BURSTS_A_SECOND))
            for rows in ROWS:
                pool.submit(send, rows)
            print("burst", flush=True)
