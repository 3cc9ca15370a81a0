"""Finds tritonserver and perf_analyzer for `tritune run`, or sets up NVIDIA's PyPI builds in the user's cache."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from tritune.runtime.processes import Program

_WHEELS = ("nvidia-pytriton==0.7.0", "tritonclient==2.51.0")
_SERVER = Path("pytriton/tritonserver")
_LIBRARIES = Path("nvidia_pytriton.libs")

# Under NumPy 2 this Triton silently turns every input into its first element repeated.
_NUMPY = "numpy<2"
# The wheel has a stub for 3.13 too, but NumPy 1 has no build for it.
_PYTHON_VERSIONS = ("3.12", "3.11", "3.10", "3.9")
_DESCRIBE_PYTHON = "import sysconfig as s; print(s.get_python_version()); print(s.get_config_var('LIBDIR'))"

_USE_OWN = "Or put tritonserver and perf_analyzer on PATH, or name them with --tritonserver and --perf-analyzer."

Say = Callable[[str], None]


@dataclass(frozen=True)
class Toolchain:
    tritonserver: Program
    perf_analyzer: Program


class ToolchainError(Exception):
    """A program is missing or unusable. The message names the cause and the fix."""


def find(tritonserver: Path | None = None, perf_analyzer: Path | None = None, *, say: Say) -> Toolchain:
    """Takes each program from the given path, else from PATH, else from the cache. May block on a download."""
    server = _own_server(tritonserver)
    analyzer = _own_analyzer(perf_analyzer, say)
    return Toolchain(server or _cached_server(say), analyzer or _cached_analyzer(say))


def find_analyzer(perf_analyzer: Path | None, *, say: Say) -> Program:
    """As `find`, for a run that starts no server."""
    return _own_analyzer(perf_analyzer, say) or _cached_analyzer(say)


def already_cached(say: Say) -> tuple[Program, ...]:
    """Those of NVIDIA's PyPI builds that are set up. Nothing is fetched."""
    if not (cache_folder() / "programs").exists():
        return ()
    return _cached_analyzer(say), *([_cached_server(say)] if (cache_folder() / "python/bin/python").exists() else [])


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tritune") / "triton-2.51"


def unpacked_wheels(say: Say) -> Path:
    """The folder that holds NVIDIA's two wheels, which are fetched on first use."""
    folder = cache_folder() / "programs"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise ToolchainError(
            "NVIDIA's PyPI builds of Triton run only on x86-64 Linux. Put tritonserver and perf_analyzer on PATH, "
            "name them with --tritonserver and --perf-analyzer, or run the job on a cluster."
        )
    with _locked():
        if not folder.exists():
            say(f"Fetching Triton 2.51 and perf_analyzer (70 MB, once) into {folder}")
            with _staged(folder) as stage:
                _pip_install(Path(sys.executable), "--no-deps", "--no-compile", "--target", str(stage), *_WHEELS)
                _link_analyzer_libraries(stage)
    return folder


def _own_server(given: Path | None) -> Program | None:
    path = _executable("tritonserver", given)
    if path is None:
        return None
    # Triton looks only in /opt/tritonserver, wherever it is installed.
    home = path.resolve().parent.parent
    folders = {"--backend-directory": home / "backends", "--cache-directory": home / "caches"}
    return Program((str(path), *(f"{flag}={folder}" for flag, folder in folders.items() if folder.is_dir())), {})


def _own_analyzer(given: Path | None, say: Say) -> Program | None:
    path = _executable("perf_analyzer", given)
    if path is None:
        return None
    # The perf-analyzer wheel's command is a wrapper that always exits 0. Its binary is in the package.
    wrapped = path.resolve().parent.parent.glob("lib*/python*/*-packages/perf_analyzer/bin/perf_analyzer")
    for candidate in (path, *wrapped):
        program = Program((str(candidate),), {})
        if _reports_failure(program):
            return program
    problem = f"{path} is not a working perf_analyzer: run without arguments, it must print its usage and fail"
    if given is not None:
        raise ToolchainError(f"{problem}. Give --perf-analyzer the real binary, or leave the flag out.")
    say(f"{problem}. Using NVIDIA's PyPI build instead.")
    return None


def _executable(name: str, given: Path | None) -> Path | None:
    found = shutil.which(name if given is None else given.absolute())
    if found is None and given is not None:
        flag = "--" + name.replace("_", "-")
        raise ToolchainError(f"{given} is not an executable file. Give {flag} the path of {name}, or leave it out.")
    return Path(found).absolute() if found else None


def _reports_failure(analyzer: Program) -> bool:
    try:
        result = _run(*analyzer.command, env=analyzer.env, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode != 0 and "--concurrency-range" in result.stdout


def _cached_analyzer(say: Say) -> Program:
    wheels = unpacked_wheels(say)
    return Program((str(wheels / "bin/perf_analyzer"),), _prepended("LD_LIBRARY_PATH", wheels / "lib"))


def _cached_server(say: Say) -> Program:
    wheels = unpacked_wheels(say)
    python = _model_python(wheels, say)
    command = (
        str(wheels / _SERVER / "bin/tritonserver"),
        f"--backend-directory={python / 'backends'}",
        f"--cache-directory={wheels / _SERVER / 'caches'}",
    )
    env = {
        # The backend's stub adopts the environment of the first python3 on PATH.
        **_prepended("PATH", python / "bin"),
        **_prepended("LD_LIBRARY_PATH", python / "libpython", wheels / _LIBRARIES),
        # Either could bring in another NumPy.
        "PYTHONHOME": "",
        "PYTHONPATH": "",
    }
    return Program(command, env)


def _model_python(wheels: Path, say: Say) -> Path:
    """The virtual environment that Python models run in, with the backend that fits its version."""
    folder = cache_folder() / "python"
    python = folder / "bin/python"
    with _locked():
        # The link also dangles once the Python behind it is uninstalled.
        if not python.exists():
            base, version, library = _embeddable_python()
            say(f"Setting up Python {version} for models. To add a package: {python} -m pip install '{_NUMPY}' NAME")
            with _staged(folder) as stage:
                _set_up(str(base), "-m", "venv", "--without-pip", str(stage))
                _pip_install(stage / "bin/python", "pip", _NUMPY)
                # Bytecode would go into the user's repository, and the stub ignores the variable that stops it.
                hook = stage / f"lib/python{version}/site-packages/no-bytecode.pth"
                hook.write_text("import sys; sys.dont_write_bytecode = True\n")
                _link(stage / "libpython", library)
                stub = wheels / _SERVER / "python_backend_stubs" / version / "triton_python_backend_stub"
                _link(stage / "backends/python", stub, *(wheels / _SERVER / "backends/python").iterdir())
    if not any(folder.glob("lib/python*/site-packages/numpy-1.*.dist-info")):
        raise ToolchainError(
            f"{folder} no longer has NumPy 1, and under NumPy 2 this Triton corrupts every input. "
            f"Run: {python} -m pip install '{_NUMPY}'"
        )
    return folder


def _embeddable_python() -> tuple[Path, str, Path]:
    """A Python that Triton's stub can load: its program, its version and its shared library."""
    on_path = (shutil.which(f"python{version}") for version in _PYTHON_VERSIONS)
    for python in filter(None, (sys.executable, *on_path)):
        result = _run(python, "-I", "-c", _DESCRIBE_PYTHON)
        if result.returncode == 0:
            version, folder = result.stdout.splitlines()[-2:]
            library = Path(folder) / f"libpython{version}.so.1.0"
            if version in _PYTHON_VERSIONS and library.exists():
                return Path(python), version, library
    raise ToolchainError(
        "NVIDIA's PyPI build of Triton needs Python 3.9 to 3.12 with its shared library, and none is on PATH. "
        f"Run `uv python install 3.12`, or install your system's libpython3 package. {_USE_OWN}"
    )


def _link_analyzer_libraries(wheels: Path) -> None:
    """perf_analyzer asks by their plain names for two libraries that the server's wheel holds under hashed ones."""
    (wheels / "lib").mkdir()
    for name, pattern in {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}.items():
        (library,) = (wheels / _LIBRARIES).glob(pattern)
        (wheels / "lib" / name).symlink_to(".." / _LIBRARIES / library.name)


def _link(folder: Path, *targets: Path) -> None:
    folder.mkdir(parents=True)
    for target in targets:
        (folder / target.name).symlink_to(target.resolve())


@contextmanager
def _locked() -> Iterator[None]:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with FileLock(cache_folder() / "lock"):
            yield
    except OSError as error:
        raise ToolchainError(
            f"Cannot set up Triton in {cache_folder()}: {error}. Set XDG_CACHE_HOME to a writable folder. {_USE_OWN}"
        ) from error


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yields a path to fill, which becomes `folder` only once it is complete. The caller holds the lock."""
    stage = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(stage, ignore_errors=True)
    yield stage
    shutil.rmtree(folder, ignore_errors=True)
    stage.rename(folder)


def _pip_install(python: Path, *arguments: str) -> None:
    pip = (sys.executable, "-m", "pip", "--python", str(python), "--disable-pip-version-check", "--no-input")
    _set_up(*pip, "install", "--quiet", "--no-user", "--only-binary=:all:", *arguments)


def _set_up(*command: str) -> None:
    # With the user's PYTHONPATH, pip would take packages found there as installed.
    result = _run(*command, env={"PYTHONPATH": "", "PIP_REQUIRE_VIRTUALENV": "0"})
    if result.returncode != 0:
        cause = "\n".join(result.stdout.strip().splitlines()[-5:])
        raise ToolchainError(
            f"Could not set up NVIDIA's PyPI build of Triton:\n{cause}\n"
            f"It needs glibc 2.35 or later, and a package index that pip can reach. {_USE_OWN}"
        )


def _run(
    *command: str, env: Mapping[str, str] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=timeout,
    )


def _prepended(variable: str, *folders: Path) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, (*map(str, folders), os.environ.get(variable))))}
