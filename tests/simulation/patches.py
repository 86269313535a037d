"""The API server's kinds of patch. Each returns a new document, and shares what is unchanged."""

_DELETE_FROM = "$deleteFromPrimitiveList/"
_MERGE_KEYS = {"conditions": "type", "ownerReferences": "uid", "podIPs": "ip"}


def merge_patch(document, patch):
    if not isinstance(patch, dict):
        return patch
    merged = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def strategic_patch(document, patch):
    merged = dict(document or {})
    for key, value in patch.items():
        if key.startswith(_DELETE_FROM):
            name = key.removeprefix(_DELETE_FROM)
            merged[name] = [each for each in merged.get(name, ()) if each not in value]
        elif value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = strategic_patch(merged.get(key), value)
        elif key == "finalizers":
            merged[key] = list(dict.fromkeys([*value, *merged.get(key, ())]))
        elif by := _MERGE_KEYS.get(key):
            old = {each[by]: each for each in merged.get(key, ())}
            changed = [strategic_patch(old.pop(each[by], None), each) for each in value]
            merged[key] = [*changed, *old.values()]
        else:
            merged[key] = value
    return merged


def json_patch(document, operations):
    """Apply `add` and `replace` to keys of objects. A missing parent raises KeyError."""

    def changed(part, keys, value):
        return part | {keys[0]: changed(part[keys[0]], keys[1:], value) if keys[1:] else value}

    for each in operations:
        assert each["op"] in ("add", "replace"), f"{each['op']} is not simulated"
        document = changed(document, each["path"].split("/")[1:], each["value"])
    return document


def without_nulls(document):
    if isinstance(document, dict):
        return {key: without_nulls(it) for key, it in document.items() if it is not None}
    return list(map(without_nulls, document)) if isinstance(document, list) else document
