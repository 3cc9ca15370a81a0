"""Adding the backend's own options to the axes of a config."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tritune.api.knobs import BackendOptions, ConfigSpace
from tritune.search.problem import Axis, ConfigAxes, Option
from tritune.triton import backends
from tritune.triton.backends import BackendOption
from tritune.triton.config import ModelConfig, copy_of
from tritune.triton.fields import is_set, set_field

MOST_CPU_INSTANCES = 16
"""Each has its own copy of the weights."""
_THREADS_OF_AN_UNKNOWN_SERVER = (1, 2, 4, 8)


@dataclass(frozen=True)
class Surroundings:
    """What the options of one model depend on, besides its own config."""

    default: BackendOptions
    cpus: int | None = None
    server_args: Sequence[str] = ()
    other_backends: Sequence[str] = ()
    """Those of the other models on the server."""


def with_options(axes: ConfigAxes, base: ModelConfig, space: ConfigSpace, around: Surroundings) -> ConfigAxes:
    known = backends.options_of(base, around.server_args)
    wanted = space.backend_options or around.default
    fields, options = dict(axes.fields), {}
    for option in known:
        if _is_open(option, axes, wanted, around) and (values := tuple(_values(option, base, around.cpus))):
            fields[option.path], options[option.path] = Axis((None, *values)), Option(option.type, option.kind)
    counts = axes.instance_count
    if space.instance_count is None and any(option.type == "Threads" for option in options.values()):
        counts = _up_to_the_cpus(counts, around.cpus) if axes.instance_kind.values == ("CPU",) else counts
    server_wide = tuple(option.path for option in known if option.server_wide and option.path in fields)
    return replace(
        axes, fields=fields, options=options, instance_count=counts, cpus=around.cpus, server_wide_fields=server_wide
    )


def _is_open(option: BackendOption, axes: ConfigAxes, wanted: BackendOptions, around: Surroundings) -> bool:
    return (
        wanted != "Keep"
        and (option.type != "Precision" or wanted == "AnyPrecision")
        and option.kind in axes.instance_kind.values
        and not any(f"{option.path}.".startswith(f"{path}.") for path in axes.fields)
        # Which model's value held would depend on the order of loading.
        and not (option.server_wide and option.backend in around.other_backends)
    )


def _values(option: BackendOption, base: ModelConfig, cpus: int | None) -> Iterator[str]:
    """Those that change the config. What the user chose for accelerators is never replaced: it has their settings."""
    if option.type == "Precision" and is_set(base, option.path):
        return
    for value in option.values or map(str, _thread_counts(cpus)):
        changed = copy_of(base)
        set_field(changed, option.path, value)
        if changed != base:
            yield value


def _thread_counts(cpus: int | None) -> Sequence[int]:
    if cpus is None:
        return _THREADS_OF_AN_UNKNOWN_SERVER
    return sorted({1, *(max(cpus // share, 1) for share in (1, 2, 4, MOST_CPU_INSTANCES))})


def _up_to_the_cpus(counts: Axis[int], cpus: int | None) -> Axis[int]:
    """Instances of few threads can use a large server only if there are many."""
    most = min(cpus or 0, MOST_CPU_INSTANCES)
    more = {count for count in (8, most) if counts.values[-1] < count <= most}
    return Axis((*counts.values, *sorted(more)))
