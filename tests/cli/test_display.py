"""The terminal is never silent for long."""

import threading

from tritune.cli import display, output


def test_the_last_step_is_repeated_while_the_caller_is_blocked(monkeypatch):
    lines, arrived = [], threading.Semaphore(0)
    monkeypatch.setattr(display, "LONGEST_SILENCE", 0.02)
    monkeypatch.setattr(output, "say", lambda line, warning: (lines.append(line), arrived.release()))
    with display.Display() as shown:
        shown.say("Fetching Triton.\nIt is large.")
        shown.say("A warning.", warning=True)
        while sum(line.endswith(" s later, still: Fetching Triton.") for line in lines) < 2:
            assert arrived.acquire(timeout=60)
    assert not any("still: A warning" in line for line in lines)
