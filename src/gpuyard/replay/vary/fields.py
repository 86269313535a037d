"""Setting a field of plain YAML data by a dotted name, as the data's type spells it."""

from typing import Any

from msgspec import inspect

from gpuyard.suggestions import suggestion

UNSET = "none"
"""The value that takes a field away."""

_QUOTAS = "guarantee", "limit", "userLimit", "servingLimit"


def split_name(path: str, names: list[str], what: str) -> tuple[str, str]:
    """Return the name at the front of a path, and the rest. A name may have dots in it."""
    if fitting := [name for name in names if f"{path}.".startswith(f"{name}.")]:
        name = max(fitting, key=len)
        return name, path[len(name) + 1 :]
    given = path.partition(".")[0]
    hint = suggestion(given, names) if names else "The input has none"
    raise ValueError(f"there is no {what} {given!r}. {hint}")


def field_names(kind: type) -> list[str]:
    return list(_fields(inspect.type_info(kind)))


def set_field(data: dict[str, Any], kind: type, path: str, value: str) -> None:
    """Raise ValueError if there is no such field. The value is checked when the data is read."""
    _set(data, inspect.type_info(kind), path, value)


def _set(data: dict[str, Any], kind: inspect.Type, path: str, value: str) -> None:
    fields = {name: it for name, it in _fields(kind).items() if name != "name"}
    if not path:
        raise ValueError(f"add one of its fields: {', '.join(fields)}")
    name, rest = split_name(path, list(fields), "field")
    rest = rest or ("gpu" if name in _QUOTAS else "")
    match _bare(fields[name]):
        case inspect.StructType() as inner:
            data[name] = data.get(name) or {}
            _set(data[name], inner, rest, value)
        case inspect.DictType() if rest:
            data[name] = data.get(name) or {}
            _put(data[name], rest, value, value)
        case inspect.DictType():
            raise ValueError(f"add one of its keys, as in {name}.KEY")
        case inspect.ListType(item_type=item) if isinstance(_bare(item), inspect.StructType):
            entries = {it.get("name") or it.get("group"): it for it in data.get(name) or ()}
            if None in entries or not rest:
                raise ValueError(f"{name} is a list, and only an entry with a name can be varied")
            entry, rest = split_name(rest, list(map(str, entries)), f"entry of {name}")
            _set(entries[entry], _bare(item), rest, value)
        case _ if rest:
            raise ValueError(f"{name} has no fields")
        case inspect.ListType():
            _put(data, name, value, [value])
        case _:
            _put(data, name, value, value)


def _put(data: dict[str, Any], key: str, value: str, written: object) -> None:
    data.pop(key, None)
    if value != UNSET:
        data[key] = written


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    assert isinstance(kind, inspect.StructType)
    return {field.encode_name: field.type for field in kind.fields}


def _bare(kind: inspect.Type) -> inspect.Type:
    """Return a type without its constraints, and a union's first choice."""
    match kind:
        case inspect.Metadata(type=inner) | inspect.UnionType(types=[inner, *_]):
            return _bare(inner)
    return kind
