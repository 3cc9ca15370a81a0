"""One run from start to end, over a Runtime and a Store."""
