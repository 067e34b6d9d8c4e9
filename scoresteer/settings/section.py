"""The base of every settings section, and its error messages."""

from typing import Any, Self, TypeVar, Union, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from scoresteer.errors import UserError, suggest


class Section(BaseModel):
    """Immutable settings that refuse unknown keys. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UserError(_explain(type(self), error.errors()[0])) from None

    # Nested sections then skip this method, so that an error carries its whole dotted key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def given(cls, values: "Given[Self]") -> Self:
        """The section from itself, from a dict of its keys, or from nothing."""
        return values if isinstance(values, Section) else cls(**(values or {}))


S = TypeVar("S", bound=Section)
Given = Union[S, dict[str, Any], None]  # noqa: UP007 (a generic alias)


def _explain(section: type[BaseModel], error: ErrorDetails) -> str:
    """One sentence that names the key at fault."""
    path = []
    for part in error["loc"]:
        if part not in section.model_fields:
            break
        path.append(str(part))
        annotation = section.model_fields[str(part)].annotation
        nested = [a for a in (annotation, *get_args(annotation)) if type(a) is type(Section)]
        if not nested:
            break
        section = nested[0]
    key = ".".join(path)
    match error["type"]:
        case "extra_forbidden":
            name = str(error["loc"][-1])
            return f"Unknown key {'.'.join([*path, name])!r}. {suggest(name, section.model_fields)}"
        case "missing":
            return f"The key {key!r} is required: add {key}=VALUE."
        case "model_type":
            return f"{key!r} is a section: set one of its keys ({', '.join(section.model_fields)})."
        case "value_error":
            return f"{key}: {error['ctx']['error']}" if key else str(error["ctx"]["error"])
    return f"{key}={error['input']!r}: {error['msg'].replace('Input should', 'it should', 1)}."
