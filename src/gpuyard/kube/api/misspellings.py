"""Keys that are meant for gpuyard and that it does not know, with their likely spelling."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import chain, islice

from gpuyard.kube.api.keys import ADMINISTRATORS_KEYS, POD_KEYS, PREFIX, WRITTEN_KEYS
from gpuyard.suggestions import nearest

_KNOWN = {PREFIX + name for name in (*POD_KEYS, *ADMINISTRATORS_KEYS, *WRITTEN_KEYS)}
# A tenant's manifest must not cost the controller much.
_KEYS_READ, _MOST_TOLD, _PARTS_READ = 100, 5, 1000
_LONGEST_KEY = 100


def misspellings(*key_sets: Iterable[str]) -> list[str]:
    """Return a message for each unknown key of these labels and annotations, up to five."""
    keys = chain.from_iterable(islice(each, _KEYS_READ) for each in key_sets)
    told = filter(None, (_message_for(key[:_LONGEST_KEY]) for key in keys))
    return list(dict.fromkeys(islice(told, _MOST_TOLD)))


def misspellings_in(manifest: Mapping[str, object]) -> list[str]:
    """Return the same for an object and all the templates in it."""
    return misspellings(*_key_sets(manifest))


def _key_sets(manifest: Mapping[str, object]) -> Iterator[Iterable[str]]:
    parts: list[object] = [{name: manifest.get(name) for name in ("metadata", "spec")}]
    for part in islice(parts, _PARTS_READ):  # It grows as it is read, so the shallow come first.
        if isinstance(part, dict):
            if isinstance(about := part.get("metadata"), dict):
                key_sets = about.get("annotations"), about.get("labels")
                yield from (each for each in key_sets if isinstance(each, dict))
            part = [each for name, each in part.items() if name != "metadata"]
        if isinstance(part, list):
            parts += (each for each in part if isinstance(each, dict | list))


@lru_cache(4096)
def _message_for(key: str) -> str | None:
    domain, _, name = key.rpartition("/")
    is_ours = f"{domain}/" == PREFIX
    if key in _KNOWN or not (is_ours or _resembles_our_domain(domain)):
        return None
    meant = nearest(name, POD_KEYS)
    if not (meant or is_ours):
        return None
    hint = f" Did you mean {PREFIX}{meant}?" if meant else ""
    return f"{key} is not a key that gpuyard knows, so it is ignored.{hint}"


@lru_cache(1024)
def _resembles_our_domain(domain: str) -> bool:
    """Return whether its first label is like ours. A subdomain of ours has keys of its own."""
    return SequenceMatcher(None, domain.lower().partition(".")[0], "gpuyard").ratio() > 0.8
