"""From a parsed file to typed records, with errors that start with the field at fault."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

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
        key, cause = match[2][:80], "this key is missing"
        place = f"{place}.{key}".removeprefix(".")
        if match[1] == "contains unknown":
            keys = [field.encode_name for field in _all("fields", expected)]
            known = {name: meant for name, meant in (synonyms or {}).items() if meant in keys}
            known |= {name: name for name in keys}
            close = closest(key, known)
            hint = f"did you mean {known[close]}?" if close else f"the keys are {', '.join(keys)}"
            cause = f"there is no such key; {hint}"
    elif cause.startswith("Invalid enum value"):
        choices = ", ".join(map(str, _all("values", expected)))
        cause = f"{cause.removeprefix('Invalid enum value ')[:80]} is not one of {choices}"
    elif place and re.match(r"[\w\[\]]+: ", cause):
        # A record's own check, which names a field inside it.
        raise BadField(f"{place}.{cause}")
    else:
        cause = cause.replace("Expected", "expected", 1)
    raise BadField(f"{place}: {cause}" if place else cause)


def require_format(table: dict[str, Any], newest: int) -> None:
    if isinstance(found := table.get("format"), int) and found > newest:
        raise BadField(f"format {found} is newer than this pagefuzz reads ({newest}); upgrade it")


def _types_at(record: type, place: str) -> list[Any]:
    """Several, where a union is on the way."""
    found: list[Any] = [msgspec.inspect.type_info(record)]
    for part in re.findall(r"\w+|\[[^]]*]", place):
        items = [each.item_type for each in found if hasattr(each, "item_type")]
        fields = [field.type for field in _all("fields", found) if field.encode_name == part]
        found = items + fields + _all("types", items + fields)
    return found


def _all(parts: str, kinds: list[Any]) -> list[Any]:
    return [part for each in kinds for part in getattr(each, parts, ())]
