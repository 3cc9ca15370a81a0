"""Our own client, for what perf_analyzer cannot do: read answers, and send batches of chosen sizes.

It starts for each use, so what `__main__` imports stays clear of pydantic and of the rest of tritune.
"""
