"""What every part of a resource has in common."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from tritune.api import patterns

ObjectName = Annotated[str, Field(max_length=253, pattern=patterns.OBJECT_NAME)]
# A model's name is its folder's, so anything that stays inside the repository.
ModelName = Annotated[str, Field(max_length=200, pattern=patterns.MODEL_NAME)]
Text = Annotated[str, Field(min_length=1, max_length=1024)]


class Part(BaseModel):
    """Immutable, camelCase on the wire, and strict about unknown fields so that a typo never passes."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def require_one_of(self, *names: str, or_none: bool = False) -> None:
        given = [to_camel(name) for name in names if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} exclude each other: keep one")
        if not given and not or_none:
            raise ValueError(f"set one of {', '.join(map(to_camel, names))}")


def require_distinct(what: str, values: Iterable[Hashable]) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise ValueError(f"{what} {repeated[0]!r} is listed twice: keep one")


class Metadata(Part):
    """The part of Kubernetes' object metadata that tritune reads."""

    model_config = ConfigDict(extra="ignore")

    name: ObjectName
    namespace: str | None = None
    uid: str | None = None
    generation: int = 1
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
