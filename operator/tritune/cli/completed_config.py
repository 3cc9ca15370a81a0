"""The config that Triton would serve for a model whose own does not list its inputs."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.message import DecodeError

from tritune.api.reasons import Failure, Reason
from tritune.api.spec import Spec
from tritune.cli.display import Display
from tritune.cli.output import say
from tritune.runtime.local import toolchain
from tritune.runtime.local.folders import Folders
from tritune.runtime.local.runtime import LocalRuntime
from tritune.triton import onnx_file, server_flags
from tritune.triton.config import ModelConfig
from tritune.triton.control import ControlError
from tritune.triton.diagnosis import diagnose
from tritune.tuning.runtime import ServerEnded, ServerRequest


def completed_config(folder: Path, written: ModelConfig | None) -> ModelConfig | None:
    """An ONNX file is read, since few machines have its backend. Any other model is loaded in Triton."""
    config = written or ModelConfig(name=folder.name)
    versions = sorted((int(entry.name), entry) for entry in folder.iterdir() if entry.name.isdecimal())
    if not (versions and versions[-1][1].is_dir() and any(versions[-1][1].iterdir())):
        return written
    file = versions[-1][1] / (config.default_model_filename or "model.onnx")
    file = file / "model.onnx" if file.is_dir() else file
    try:
        if file.suffix == ".onnx" and file.is_file():
            return onnx_file.completed(config, file)
        say(f"Loading {folder.name} in Triton to learn its inputs.")
        return asyncio.run(_served(folder))
    except DecodeError:
        cause = f"{file} is not an ONNX file. If it is a Git LFS pointer, run `git lfs pull`."
    except (Failure, toolchain.ToolchainError, ValueError, TimeoutError) as error:
        cause = str(error) or "Triton did not load it in time."
    say(f"The inputs of {folder.name} could not be listed. {cause}", warning=True)
    return written


async def _served(folder: Path) -> ModelConfig:
    spec = Spec.model_validate({"repository": {"path": "."}, "models": [{"name": folder.name}]})
    request = ServerRequest((server_flags.EXPLICIT_CONTROL,), (), None, lambda _: asyncio.sleep(0))
    with (
        Display(f"Loading {folder.name} to list its inputs.") as display,
        TemporaryDirectory(prefix="tritune-") as scratch,
    ):
        runtime = LocalRuntime(
            spec, Folders(folder.parent, folder.parent), toolchain.find(say=display.say), Path(scratch)
        )
        try:
            async with runtime.server(request) as server:
                try:
                    await server.control.load(folder.name, None, timeout=spec.server.load_timeout_seconds)
                    return await server.control.served_config(folder.name)
                except ControlError as error:
                    raise diagnose(str(error), await server.log(), fallback=Reason.MODEL_LOAD_FAILED) from error
        except ServerEnded as ended:
            raise diagnose("", ended.log, fallback=Reason.SERVER_CRASHED) from ended
