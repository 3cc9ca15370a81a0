"""`tritune get`."""

import itertools
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from tritune.cli import output, records
from tritune.cli.address import Address
from tritune.cli.exits import Exit, Stop
from tritune.report.analysis.study import has_own_result, state
from tritune.report.formatting import printable
from tritune.report.record import Record
from tritune.report.sections import diff
from tritune.tuning.records.status import published_configs


def get(address: Address, form: str, *, model: str | None, as_diff: bool, repository: Path | None) -> None:
    if (form != "text") + as_diff + (repository is not None) > 1 or (model and (as_diff or form != "text")):
        raise Stop("Give only one of -o, --diff and --write. --model goes with --write, or alone.")
    record = records.read(address)
    if form != "text":
        output.emit(output.serialised(output.resource(record.job), form))
        return
    configs = _best(record, model)
    if repository:
        write_configs(configs, repository)
    elif as_diff:
        if not (changes := diff.config_diff(record)):
            output.say("The baseline was kept, so nothing differs.")
        output.emit_diff(printable(changes))
    elif len(configs) == 1:
        output.emit(*configs.values())
    else:
        output.say(f"These are {len(configs)} files. --model prints one, and --write puts each in its place.")
        output.emit("\n".join(f"# {printable(name)}/config.pbtxt\n{text}" for name, text in configs.items()))


def _best(record: Record, model: str | None) -> dict[str, str]:
    job, configs = record.job, published_configs(record.job.status)
    if not (configs and job.status.best):
        raise Stop(f"{job.metadata.name} has no best config. {state(job)}", Exit.NO_RESULT)
    if not has_own_result(job) or job.status.observed_generation < job.metadata.generation:
        output.say(f"This is from generation {job.status.best.observed_generation}, before the last edit.", True)
    lacking = [entry.name for entry in job.status.best.models if not entry.config]
    if model in lacking:
        raise Stop(f"{model} has no best config. {state(job)}", Exit.NO_RESULT)
    if model is None and lacking:
        output.say(f"There is no best config for {', '.join(lacking)}. {state(job)}", warning=True)
    if model is not None and model not in configs:
        raise Stop(f"{job.metadata.name} has no model {model!r}. Give --model one of: {', '.join(configs)}.")
    return configs if model is None else {model: configs[model]}


def write_configs(configs: Mapping[str, str], repository: Path) -> None:
    """Every file is staged before the first is replaced, since an ensemble's configs only fit each other."""
    present = {entry.name for entry in repository.iterdir() if entry.is_dir()} if repository.is_dir() else set()
    if absent := [name for name in configs if name not in present]:
        fix = "Give --write the model repository: the folder that holds the models' own folders."
        raise Stop(f"{repository} has no folder for {', '.join(absent)}, so nothing was written. {fix}")
    staged: dict[Path, Path] = {}
    with ExitStack() as clean_up:
        for name, text in configs.items():
            file = repository / name / "config.pbtxt"
            if file.exists() and file.read_bytes() == text.encode():
                output.say(f"{file} is already this config.")
                continue
            staged[file] = partial = file.with_name(".config.pbtxt.partial")
            clean_up.callback(partial.unlink, missing_ok=True)
            partial.write_bytes(text.encode())
            if file.exists():
                shutil.copymode(file, partial)
        kept = {file: _keep(file) for file in staged if file.exists()}
        for file, partial in staged.items():
            partial.replace(file)
            output.say(f"Wrote {file}." + (f" The old one is {kept[file].name} beside it." if file in kept else ""))


def _keep(file: Path) -> Path:
    """The user's comments are only in the old file."""
    names = (file.with_name(f"{file.name}.{number}.bak") for number in itertools.count(1))
    return Path(shutil.copy2(file, next(path for path in names if not path.exists())))
