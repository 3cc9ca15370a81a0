"""`python -m tritune.triton.storage URI FOLDER SECONDS PATH...`, with the variables that Triton would have."""

import os
import sys
import threading
from pathlib import Path

from obstore.exceptions import BaseError

from tritune.triton.storage.buckets import Unsupported, bucket_of
from tritune.triton.storage.download import download


def _give_up(cause: str) -> None:
    """Its last line is the cause. Threads that are still reading are not waited for."""
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    if len(sys.argv) < 5 or not sys.argv[3].isdecimal():
        sys.exit(f"usage: {__doc__}")
    uri, folder, seconds, *paths = sys.argv[1:]
    deadline = threading.Timer(int(seconds), _give_up, [f"it took more than {seconds} s"])
    deadline.daemon = True
    deadline.start()
    try:
        download(bucket_of(uri), Path(folder), paths)
    except (Unsupported, BaseError, OSError, ValueError) as error:
        _give_up(str(error).partition("\n")[0])


if __name__ == "__main__":
    main()
