"""Loading models as the user has them, and finding the models that they call."""

import difflib
from collections.abc import Iterator, Mapping, Sequence

from google.protobuf.text_format import ParseError

from tritune.api.reasons import Failure, Reason
from tritune.api.spec import Member, Model
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.tuning.bench import Bench

_LISTED_NAMES = 20


def entries(model: Model, field: str) -> Iterator[tuple[Model | Member, str]]:
    """The model's listed members and then itself, each with its place in the job."""
    for index, member in enumerate(model.members or ()):
        yield member, f"{field}.members[{index}]"
    yield model, field


def base_config(entry: Model | Member, field: str) -> ModelConfig | None:
    if entry.base_config is None:
        return None
    try:
        config = configs.parse(entry.base_config)
    except ParseError as error:
        raise Failure(Reason.INVALID_CONFIG, f"{field}.baseConfig is not a valid config.pbtxt: {error}") from error
    config.name = config.name or entry.name
    if config.name != entry.name:
        raise Failure(Reason.INVALID_CONFIG, f"{field}.baseConfig is named {config.name!r}: name it {entry.name!r}.")
    return config


async def load_as_given(bench: Bench, models: Mapping[str, Model]) -> dict[str, ModelConfig]:
    """Loads the models, by their place in the job, and returns every config in an order that can be loaded."""
    held = await bench.hold()
    listed = [pair for field, model in models.items() for pair in entries(model, field)]
    given = {entry.name: config for entry, field in listed if (config := base_config(entry, field))}
    async with bench.blaming(Reason.STORAGE_ACCESS, "Listing the repository"):
        present = await held.control.models()
    for entry, field in listed:
        _require_present(entry.name, present, f"{field}.name")

    bases: dict[str, ModelConfig] = {}

    async def read(name: str) -> None:
        if name not in bases:
            served = await held.control.served_config(name)
            for step in configs.steps_of(served):
                await read(step)
            written = given.get(name) or _parsed(await held.server.config_file(name))
            bases[name] = configs.without_fill_ins(served, written=written, gpus=held.facts.gpus)

    held.loads += 1
    # An ensemble brings its members with it, so those with a config of their own go first.
    for entry, _ in sorted(listed, key=lambda pair: isinstance(pair[0], Model) or pair[0].name not in given):
        if entry.name not in bases:
            async with bench.blaming(Reason.MODEL_LOAD_FAILED, f"Loading {entry.name!r}"):
                await held.control.load(entry.name, given.get(entry.name), timeout=bench.timeout)
                await read(entry.name)
    held.loaded = {name: configs.to_text(base) for name, base in bases.items()}
    return bases


def members_of(model: Model, bases: Mapping[str, ModelConfig]) -> tuple[str, ...]:
    """Every model that this one calls, however deep, in the order of loading."""
    found: set[str] = set()
    pending = [model.name, *(member.name for member in model.members or ())]
    while pending:
        found.add(name := pending.pop())
        pending += set(configs.steps_of(bases[name])) - found
    return tuple(name for name in bases if name in found and name != model.name)


def _parsed(text: str | None) -> ModelConfig | None:
    """The file only settles what is a fill-in, and Triton has accepted it, so one that cannot be read is no error."""
    try:
        return configs.parse(text) if text else None
    except ParseError:
        return None


def _require_present(name: str, present: Sequence[str], field: str) -> None:
    if name in present:
        return
    # A ConfigMap volume has hidden folders of its own.
    models = [model for model in present if not model.startswith(".")]
    if nearest := difflib.get_close_matches(name, models, n=1):
        hint = f"Did you mean {nearest[0]!r}? Correct {field}."
    elif models and not all(model.isdigit() for model in models):
        more = " and more" if len(models) > _LISTED_NAMES else ""
        hint = f"It has {', '.join(map(repr, models[:_LISTED_NAMES]))}{more}. Correct {field}."
    else:
        hint = "It has no models at all: spec.repository must be the folder that holds the models' own folders."
    raise Failure(Reason.MODEL_NOT_FOUND, f"The repository has no model {name!r}. {hint}")
