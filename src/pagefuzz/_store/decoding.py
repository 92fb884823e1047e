"""From a parsed file to typed records, with errors that start with the field at fault."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from pagefuzz._errors import BadField
from pagefuzz._spelling import closest

T = TypeVar("T")

_PLACE = re.compile(r"(.*?)(?: - at `\$\.?([^`]*)`)?", re.DOTALL)
_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)


def convert(table: Any, record: type[T], synonyms: Mapping[str, str] | None = None) -> T:
    """`synonyms` are names that people may know a key by. They are suggested, not accepted."""
    try:
        return msgspec.convert(table, record)
    except UnicodeEncodeError as error:
        raise BadField(f"{error.object[:80]!a}: half of a surrogate pair is not text") from None
    except msgspec.ValidationError as error:
        match = _PLACE.fullmatch(str(error))
        assert match is not None
        cause, place = match[1], match[2] or ""

    expected = _types_at(record, place)
    if match := _FIELD.fullmatch(cause):
        key = match[2][:80]
        place = f"{place}.{key}".removeprefix(".")
        if match[1] == "missing required":
            cause = "this key is missing"
        else:
            keys = [field.encode_name for field in _fields(expected)]
            cause = f"there is no such key; {suggestion(key, keys, synonyms)}"
    elif cause.startswith("Invalid enum value"):
        literals = (each for each in expected if isinstance(each, inspect.LiteralType))
        choices = ", ".join(str(value) for each in literals for value in each.values)
        cause = f"{cause.removeprefix('Invalid enum value ')[:80]} is not one of {choices}"
    elif place and re.match(r"[\w\[\]]+: ", cause):
        # A record's own check, which names a field inside it.
        raise BadField(f"{place}.{cause}")
    else:
        cause = cause.replace("Expected", "expected", 1)
    raise BadField(f"{place}: {cause}" if place else cause)


def suggestion(key: str, keys: Collection[str], synonyms: Mapping[str, str] | None = None) -> str:
    meanings = {name: name for name in keys}
    meanings |= {name: meant for name, meant in (synonyms or {}).items() if meant in keys}
    close = closest(key, meanings)
    return f"did you mean {meanings[close]}?" if close else f"the keys are {', '.join(keys)}"


def _types_at(record: type, place: str) -> list[inspect.Type]:
    found = [inspect.type_info(record)]
    for part in re.findall(r"\w+|\[[^]]*]", place):
        if part.startswith("["):
            found = [each.item_type for each in found if isinstance(each, inspect.CollectionType)]
        else:
            found = [field.type for field in _fields(found) if field.encode_name == part]
        found = [option for each in found for option in _options(each)]
    return found


def _options(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)


def _fields(kinds: list[inspect.Type]) -> list[inspect.Field]:
    structs = (each for each in kinds if isinstance(each, inspect.StructType))
    return [field for each in structs for field in each.fields]
