"""Loading models as the user has them, and finding the models that they call."""

import difflib
from collections.abc import Iterator, Mapping, Sequence

from google.protobuf.text_format import ParseError

from tritune.api.reasons import Failure, Reason
from tritune.api.results import Note
from tritune.api.spec import Member, Model, Spec
from tritune.triton import config as configs
from tritune.triton.config import ModelConfig
from tritune.triton.fill_ins import without_fill_ins
from tritune.tuning.measurement.server_session import ServerSession
from tritune.tuning.runtime import Server

# The status holds each config twice, and a resource holds 1.5 MiB.
MAX_CONFIG_BYTES = 450_000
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


async def load_as_given(
    session: ServerSession, spec: Spec, models: Mapping[str, Model]
) -> tuple[dict[str, ModelConfig], dict[str, str], list[Note]]:
    """Loads the models, by their place in the job. Returns every config in an order that can be loaded."""
    server = await session.server()
    listed = [pair for field, model in models.items() for pair in entries(model, field)]
    async with session.diagnosing(Reason.STORAGE_ACCESS, "Listing the repository"):
        present = await server.control.models()
    for entry, field in listed:
        _require_present(entry.name, present, f"{field}.name")
    names = [entry.name for entry, _ in listed]
    given = {entry.name: config for entry, field in listed if (config := base_config(entry, field))}
    written, marked = await _written(server, names, given)
    bases: dict[str, ModelConfig] = {}

    async def add(served: ModelConfig) -> None:
        for step in configs.steps_of(served):
            if step not in bases:
                await add(await server.control.served_config(step))
        bases[served.name] = without_fill_ins(served, written=written.get(served.name), gpus=server.facts.gpus)

    # An ensemble loads its members from their files, so those whose file will not do go first.
    overrides = {name: config for name, config in written.items() if name in given or name in marked}
    for name in (*overrides, *names):
        if name not in bases:
            served = await session.load_model(name, overrides.get(name))
            async with session.diagnosing(Reason.MODEL_LOAD_FAILED, f"Reading the members of {name!r}"):
                await add(served)
    await session.note_serving({name: configs.to_text(base) for name, base in bases.items()})
    message = "{}/config.pbtxt starts with a byte-order mark, which Triton refuses. The published config has none."
    check_config_size(spec, bases)
    return bases, {}, [Note(reason=Reason.IGNORED, message=message.format(name)) for name in marked]


async def _written(
    server: Server, names: Sequence[str], given: Mapping[str, ModelConfig]
) -> tuple[dict[str, ModelConfig], list[str]]:
    """The user's own configs as far as they can be read, members first, and which have a byte-order mark."""
    written: dict[str, ModelConfig] = {}
    marked, seen = [], set()

    async def read(name: str) -> None:
        seen.add(name)
        text = None if name in given else await server.config_file(name)
        if config := given.get(name) or _parsed(text):
            for step in configs.steps_of(config):
                if step not in seen:
                    await read(step)
            config.name = config.name or name
            written[name] = config
            if text and text.startswith(configs.BYTE_ORDER_MARK):
                marked.append(name)

    for name in names:
        if name not in seen:
            await read(name)
    return written, marked


def check_config_size(spec: Spec, bases: Mapping[str, ModelConfig]) -> None:
    shares = 1 if spec.colocate else len(spec.models)
    size, limit = sum(len(configs.to_text(base).encode()) for base in bases.values()), MAX_CONFIG_BYTES // shares
    if size > limit:
        fix = "Tune fewer models in one job" if shares > 1 else "Move long parameters into files of the model"
        raise Failure(Reason.TOO_LARGE, f"The configs of {', '.join(bases)} take {size} bytes, over {limit}. {fix}.")


def members_of(model: Model, bases: Mapping[str, ModelConfig]) -> tuple[str, ...]:
    """Every model that this one calls, however deep, in the order of loading."""
    found: set[str] = set()
    pending = [model.name, *(member.name for member in model.members or ())]
    while pending:
        found.add(name := pending.pop())
        pending += set(configs.steps_of(bases[name])) - found
    return tuple(name for name in bases if name in found and name != model.name)


def _parsed(text: str | None) -> ModelConfig | None:
    """Triton will say what is wrong with a file that does not parse."""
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
