"""What all commands share: kubectl's ways of writing flags, and an end without a traceback."""

import os
import re
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from tritune.cli.exits import Exit, Stop

_CLUSTER_FLAG = re.compile(r"(-n|--namespace|--context|--kubeconfig)|(?:-n|--namespace=|--context=|--kubeconfig=).+")


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, as_click_reads_them(args))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Python would try to flush it again on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(Exit.PIPE_CLOSED) from None
        except (typer.Exit, typer.BadParameter):
            raise
        except Exception as error:
            if (stop := _stop_for(error)) is None:
                raise
            from tritune.cli.output import say

            say(str(stop), warning=True)
            raise typer.Exit(stop.code) from error


def as_click_reads_them(args: list[str]) -> list[str]:
    """kubectl takes -o=json, and the cluster's flags before the command as well as after it."""
    args = [re.sub(r"^(-[no])=(?=.)", r"\1", arg) for arg in args]
    start = 0
    while start < len(args) and (flag := _CLUSTER_FLAG.fullmatch(args[start])):
        start += 2 if flag[1] else 1
    return [*args[start : start + 1], *args[:start], *args[start + 1 :]]


def _stop_for(error: Exception) -> Stop | None:
    """None for a fault of tritune's own, whose traceback is worth having."""
    from tritune.report.record import NothingToReport

    if isinstance(error, NothingToReport):
        return Stop(str(error), Exit.NO_RESULT)
    if isinstance(error, OSError):
        return Stop(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    return error if isinstance(error, Stop) else None
