"""A schema's dotted keys: their defaults and help, and errors that speak of them."""

import difflib
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from bytelatent.config.file_names import restored_text
from bytelatent.core.errors import UserError
from bytelatent.core.schema import Section

Schema = TypeVar("Schema", bound=Section)


def sections_in(kind: Any) -> Iterator[type[Section]]:
    if isinstance(kind, type) and issubclass(kind, Section):
        yield kind
    elif get_origin(kind) not in (list, dict):
        for inner in get_args(kind):
            yield from sections_in(inner)


def _section_of(field: FieldInfo) -> type[Section] | None:
    return next(sections_in(field.annotation), None)


@cache
def all_keys(schema: type[Section]) -> dict[str, FieldInfo]:
    """Sections, each followed by its keys: of a tagged union, those of all its members."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[field.alias or name] = field
        for section in sections_in(field.annotation):
            for key, inner in all_keys(section).items():
                keys.setdefault(f"{name}.{key}", inner)
    return keys


def holds_text(schema: type[Section], key: str) -> bool:
    field = all_keys(schema).get(key)
    kinds = () if field is None else get_args(field.annotation) or (field.annotation,)
    is_plain = field is not None and get_origin(field.annotation) not in (list, dict)
    return is_plain and any(kind is str or get_args(kind)[:1] == (str,) for kind in kinds)


def takes_a_list(schema: type[Section], key: str) -> bool:
    """In place of one value."""
    return any(
        get_origin(_bare(kind)) in (list, tuple)
        for kind in get_args(all_keys(schema)[key].annotation)
    )


def _bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def defaults(schema: type[Section]) -> dict[str, Any]:
    """As nested dictionaries, for Hydra to merge into."""
    values = {}
    for name, field in schema.model_fields.items():
        if (section := _section_of(field)) and field.default is not None:
            values[name] = defaults(section)
        elif not field.is_required():
            values[name] = field.get_default()
    return values


def flatten(config: Section) -> dict[str, Any]:
    """Dotted key -> value. A mapping whose keys are the user's, such as the mix, is one value."""
    values: dict[str, Any] = {}
    for name, value in config:
        if isinstance(value, Section):
            values |= {f"{name}.{key}": inner for key, inner in flatten(value).items()}
        elif isinstance(value, list):
            values[name] = [
                each.model_dump() if isinstance(each, Section) else each for each in value
            ]
        else:
            values[name] = value
    return values


def free_mapping_of(schema: type[Section], key: str) -> str | None:
    """The mapping with the user's own keys that `key` is, or lies in."""
    for name, field in all_keys(schema).items():
        if get_origin(field.annotation) is dict and f"{key}.".startswith(f"{name}."):
            return name
    return None


def unknown_key(schema: type[Section], key: str) -> str:
    def likeness(candidate: str) -> float:
        # The last part counts on its own, which finds optim.lr from `lrr`.
        pairs = [(key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])]
        whole, last = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
        return whole + last * (1 if "." in key else 3)

    if key in all_keys(schema):
        return (
            f"{key} does not belong where it stands. Check its section's type, and in YAML nest it."
        )
    return f"There is no key {key}. Did you mean {max(all_keys(schema), key=likeness)}?"


def validate(schema: type[Schema], values: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A union reports once for each of its members.
        problems = {_key_of(schema, each): _explain(schema, each) for each in error.errors()[::-1]}
        raise UserError("\n".join(reversed(problems.values()))) from None


def _key_of(schema: type[Section], problem: ErrorDetails) -> str:
    key, known = "", all_keys(schema)
    for number, part in enumerate(problem["loc"], 1):
        longer = f"{key}.{part}".removeprefix(".")
        is_a_unions_tag = longer not in known and number < len(problem["loc"])
        key = key if is_a_unions_tag else longer
    if problem["type"] != "extra_forbidden" and not free_mapping_of(schema, key):
        while key and key not in all_keys(schema):
            key = key.rpartition(".")[0]
    return key


def _explain(schema: type[Section], problem: ErrorDetails) -> str:
    key = _key_of(schema, problem)
    *place, last = problem["loc"] or [""]
    if place and isinstance(place[-1], int) and problem["type"] != "value_error":
        listed = all_keys(schema).get(name := ".".join(map(str, place[:-1])))
        if listed and next(sections_in(get_args(listed.annotation)[0]), None):
            return (
                f"{name}, entry {place[-1] + 1}, {last}: {problem['msg']}. ({listed.description})"
            )
    if problem["type"] == "extra_forbidden":
        return unknown_key(schema, key)
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    field = all_keys(schema).get(key)
    meaning = f" ({field.description})" if field and field.description else ""
    if problem["type"] == "missing":
        return f"{key} is not set.{meaning}"
    return restored_text(f"{key}={problem['input']!r}: {problem['msg']}.{meaning}")


def describe_keys(schema: type[Section]) -> Iterator[str]:
    """Lines for --help."""
    for key, field in all_keys(schema).items():
        if field.description:
            default = "" if field.is_required() or _section_of(field) else f" = {field.default}"
            yield f"  {key}{default}\n      {field.description}"
