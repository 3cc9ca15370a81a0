"""`tritune validate`: all of preflight that needs no server."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from tritune.api.reasons import Failure, Reason
from tritune.api.spec import Model, Spec
from tritune.cli import output
from tritune.cli.exits import Stop
from tritune.cli.job_file import JobFile, read_job_file
from tritune.cli.repository import model_names, written_config
from tritune.report import formatting
from tritune.report.analysis.progress_estimate import SearchSize, search_size
from tritune.runtime.local.folders import local_folder
from tritune.triton import config as configs
from tritune.triton import config_paths
from tritune.triton.config import ModelConfig
from tritune.triton.inputs.render import render
from tritune.tuning.preflight import discovery, planning
from tritune.tuning.workload import groups_of, label_of


def validate(path: Path, form: str) -> None:
    file = read_job_file(path)
    for line in file.warnings:
        output.say(line, warning=True)
    sizes, mistakes = {}, []
    for models in groups_of(file.job.spec):
        try:
            sizes[label_of(models)] = _check(file, models)
        except Failure as failure:
            mistakes.append(file.document.located(failure.message))
    if mistakes:
        raise Stop("\n".join(dict.fromkeys(mistakes)))
    if form == "text":
        output.emit(formatting.printable("\n".join([f"{path} is valid.", *_described(file.job.spec, sizes)])) + "\n")
    else:
        output.emit(output.serialised({"searches": [_entry(*pair) for pair in sizes.items()]}, form))


def _check(file: JobFile, models: Mapping[str, Model]) -> SearchSize:
    spec = file.job.spec
    planning.check_spec(spec, models)
    repository = local_folder(spec.repository, file.home)
    bases, guessed = _bases(spec, models, repository)
    if guessed:
        why = "has no config.pbtxt that lists inputs" if repository else "is not on this machine"
        said = f"spec.repository {why} for" if repository else f"spec.repository {why}, nor is the config of"
        unchecked = "Its inputs are not checked, and it is counted as a model that can batch."
        output.say(file.document.located(f"{said} {', '.join(guessed)}. {unchecked}"), warning=True)
    blank = {"inputs": None, "input_data": None}
    known = {field: m.model_copy(update=blank) if m.name in guessed else m for field, m in models.items()}
    workload, notes = planning.outline(spec, known, bases)
    for note in notes:
        output.say(file.document.located(note.message), warning=True)
    files = local_folder(spec.input_files, file.home) if spec.input_files else repository and file.home
    for plan in (client.inputs for client in workload.clients.values() if client.inputs.needs_files):
        if files is None:
            output.say(file.document.located(f"{plan.field}: its input files are not here to be checked."), True)
            continue
        with TemporaryDirectory() as scratch:
            render(plan, Path(scratch, "inputs.json"), files)
    return search_size(spec, workload.problem)


def _bases(
    spec: Spec, models: Mapping[str, Model], repository: Path | None
) -> tuple[dict[str, ModelConfig], list[str]]:
    """The configs that Triton would serve, members first, and the models for which that is a guess."""
    listed = {
        entry.name: (entry, at) for field, model in models.items() for entry, at in discovery.entries(model, field)
    }
    bases: dict[str, ModelConfig] = {}
    guessed: list[str] = []
    config_name = config_paths.config_name(spec.server.args)

    def add(name: str, field: str, clients: tuple[str, ...]) -> None:
        if name in clients:
            raise Failure(Reason.INVALID_CONFIG, f"{field}: the ensemble {name!r} calls itself. Correct its steps.")
        if name in bases:
            return
        if repository:
            _require_present(name, repository, f"{field}: a step of {clients[-1]!r}" if clients else f"{field}.name")
        config = discovery.base_config(*listed[name]) if name in listed else None
        config = config or (repository and written_config(repository / name, config_name)) or ModelConfig()
        config.name = name
        for group in config.instance_group:
            group.count = group.count or 1
        if not config.input:
            guessed.append(name)
            config.max_batch_size = config.max_batch_size or 1
        for step in configs.steps_of(config):
            add(step, field, (*clients, name))
        bases[name] = config

    for name, (_, field) in listed.items():
        add(name, field, ())
    return bases, guessed


def _require_present(name: str, repository: Path, place: str) -> None:
    if not (repository / name).is_dir():
        nearest = difflib.get_close_matches(name, model_names(repository), n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "Correct the name, or spec.repository."
        raise Failure(Reason.MODEL_NOT_FOUND, f"{place}: {repository} has no model {name!r}. {hint}")


def _described(spec: Spec, sizes: Mapping[str, SearchSize]) -> Iterator[str]:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    for label, size in sizes.items():
        yield (
            f"{label}: {counted(size.configs, 'config')} x {counted(size.loads, 'load')}. {spec.search.strategy} stops "
            f"by {counted(size.measurements, 'measurement')}, {formatting.duration(size.seconds)} of a server or "
            f"{formatting.duration(size.gpu_seconds)} of GPU time, whichever is first, and then confirms the winner."
        )


def _entry(label: str, size: SearchSize) -> dict[str, object]:
    most = {"measurements": size.measurements, "seconds": int(size.seconds), "gpuSeconds": int(size.gpu_seconds)}
    return {"model": label, "configs": size.configs, "loads": size.loads, "atMost": most}
