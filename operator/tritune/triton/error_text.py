"""One error's text, without the tracebacks, stack frames and C++ signatures that hide its cause."""

import re

# The Python backend's, with the innermost frame first.
_FRAMES = re.compile(r"\n\n+At:\n +([^\n]*)(?:\n  [^\n]*)*")
# Python's and TorchScript's, up to the line that names the exception or to the log's next entry.
_TRACEBACK = re.compile(
    r"Traceback (?:of TorchScript, \w+ code )?\(most recent call last\):"
    r"(?P<frames>(?:\n(?![\w.]+(?::|$)|[IWEF]\d{4} |\d{4}-\d\d-\d\dT|Thread \[).*)*)"
    r"(?:\n(?P<raised>[A-Za-z_][\w.]*(?::.*)?$))?",
    re.M,
)
_PYTHON_FRAME = re.compile(r'File "([^"\n]{1,500})", line (\d+)')
_CHAINED = re.compile(r"^(?:During handling of the above exception|The above exception was the direct cause).*", re.M)
# PyTorch's, and those that Triton prints when it crashes.
_NATIVE_FRAME = re.compile(r"\n(?:Exception raised from |frame #\d+: | ?\d+# ).*")
# ONNX Runtime names the file, the line and the whole signature before it says what is wrong.
_SIGNATURE = re.compile(
    r"(?<![\w/.+-])/[\w/.+-]{1,300}\.(?:cc|cpp|cu|h):\d+ [\w:<>,&* ]{0,300}?::[\w~]{1,100}"
    r"\((?:[^()\n]|\([^()\n]{0,200}\)){0,2000}\)(?: const)?(?: \[with [^\]\n]{0,1000}\])? "
)
_INSTANCE = re.compile(r"(for model (?:instance )?'[^']{1,200}?)(?:_\d+){1,2}'")
_STATE = re.compile(r"version \d+ is at UNAVAILABLE state: |\[request id: [^\]\n]{0,200}\] ")


def folded(text: str) -> str:
    """Each traceback is its exception and innermost frame, and every instance is under its model's name."""
    text = _TRACEBACK.sub(_exception, _FRAMES.sub(r" (at \1)", text))
    for noise in (_CHAINED, _NATIVE_FRAME, _STATE):
        text = noise.sub("", text)
    return _INSTANCE.sub(r"\1'", _SIGNATURE.sub(" ", text))


def cut(line: str, length: int, keep: tuple[int, int] | None = None) -> str:
    """Keeps both ends, since a cause stands before or after the data that an error repeats, and the span `keep`."""
    if len(line) <= length:
        return line
    part = length // (3 if keep else 2)
    if keep is None or keep[1] <= part or keep[0] >= len(line) - part:
        return f"{line[: length // 2]} ... {line[-(length // 2) :]}"
    start = max(keep[0] - part // 4, 0)
    middle = line[start : start + part]
    head, tail = line[: min(part, start)], line[max(len(line) - part, start + part) :]
    return head + " ... " * (start > part) + middle + " ... " * (start + 2 * part < len(line)) + tail


def _exception(traceback: re.Match[str]) -> str:
    raised, frames = traceback["raised"] or "", _PYTHON_FRAME.findall(traceback["frames"])
    if not frames or " (at " in raised:
        return raised
    return "{} (at {}({}))".format(raised, *frames[-1])
