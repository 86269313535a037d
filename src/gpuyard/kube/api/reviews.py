"""TokenReviews and SubjectAccessReviews: who bears a token, and whether they have a right."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from enum import Enum, auto

import msgspec
from cachetools import TTLCache
from msgspec import field

from gpuyard.kube.api.objects import Fields
from gpuyard.kube.client.rest import Api, RequestFailed, Unreachable

_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
# A right that is taken away lasts this much longer.
_REMEMBERED_FOR = 30.0
_MOST_REMEMBERED = 256
# Any pod can send tokens, and its reviews must not crowd out the scheduler's own calls.
_REVIEWS_AT_ONCE = 4
_PATIENCE = 5.0


class Right(Enum):
    """A right that a page requires. None is a path under /api, since every user may get those."""

    READ_METRICS = "get /metrics"
    LIST_PODS = "list the pods of every namespace"


_ATTRIBUTES = {
    Right.READ_METRICS: {"nonResourceAttributes": {"verb": "get", "path": "/metrics"}},
    Right.LIST_PODS: {"resourceAttributes": {"verb": "list", "resource": "pods"}},
}


class Verdict(Enum):
    """The outcome of reviewing a token for a right."""

    ALLOWED = auto()
    FORBIDDEN = auto()
    UNKNOWN_TOKEN = auto()


class _User(Fields):
    username: str = ""
    uid: str = ""
    groups: list[str] = []
    extra: dict[str, list[str]] = {}


class _Status(Fields):
    authenticated: bool = False
    user: _User = field(default_factory=_User)
    allowed: bool = False


class _Review(Fields):
    status: _Status


class Reviewer:
    """Reviews tokens, and caches for 30 s the rights that were granted.

    Refusals are not cached, since made-up tokens would push the real ones out. A tenant's token is
    a real one, and is remembered with its bearer.
    """

    def __init__(self, api: Api) -> None:
        self._api, self._slots = api, asyncio.Semaphore(_REVIEWS_AT_ONCE)
        self._allowed: TTLCache[tuple[bytes, Right], Verdict] = TTLCache(
            _MOST_REMEMBERED, _REMEMBERED_FOR
        )
        self._tenants: TTLCache[bytes, _User] = TTLCache(_MOST_REMEMBERED, _REMEMBERED_FOR)
        self._listable: TTLCache[bytes, asyncio.Task[frozenset[str] | RequestFailed]] = TTLCache(
            _MOST_REMEMBERED, _REMEMBERED_FOR
        )
        self._survey_slots = asyncio.Semaphore(_REVIEWS_AT_ONCE)

    async def verdict(self, token: str, right: Right) -> Verdict:
        """Return whether the token's bearer has the right, or raise RequestFailed."""
        key = _digest(token), right
        if key in self._allowed:
            return Verdict.ALLOWED
        if right is Right.LIST_PODS and key[0] in self._tenants:
            return Verdict.FORBIDDEN
        async with _patiently(), self._slots:
            if (user := await self._bearer_of(token)) is None:
                return Verdict.UNKNOWN_TOKEN
            if not await self._may(user, _ATTRIBUTES[right]):
                return Verdict.FORBIDDEN
        self._allowed[key] = Verdict.ALLOWED
        return Verdict.ALLOWED

    async def listable(self, token: str, namespaces: Collection[str]) -> frozenset[str]:
        """Return the namespaces whose pods a token's bearer may list, or raise RequestFailed."""
        async with _patiently():
            user = known = self._tenants.get(digest := _digest(token))
            if user is None:
                async with self._slots:
                    user = await self._bearer_of(token)
            if user is None:
                return frozenset()
            # Kubernetes must be asked of each namespace, so that is done once for all who wait.
            if (survey := self._listable.get(who := msgspec.json.encode(user))) is None:
                survey = asyncio.create_task(self._survey(user, list(namespaces)))
                self._listable[who] = survey
            found = await asyncio.shield(survey)
        if isinstance(found, RequestFailed):
            self._listable.pop(who, None)
            raise found
        if found and not known:
            self._tenants[digest] = user
        return found

    async def _survey(self, user: _User, namespaces: list[str]) -> frozenset[str] | RequestFailed:
        allowed, left = set[str](), iter(namespaces)

        async def work() -> None:
            for name in left:
                about = {"verb": "list", "resource": "pods", "namespace": name}
                async with self._survey_slots:
                    if await self._may(user, {"resourceAttributes": about}):
                        allowed.add(name)

        try:
            await asyncio.gather(*(work() for _ in range(_REVIEWS_AT_ONCE)))
        except RequestFailed as error:
            return error
        return frozenset(allowed)

    async def _bearer_of(self, token: str) -> _User | None:
        bearer = await self._ask(_TOKEN_REVIEWS, {"token": token})
        return bearer.user if bearer.authenticated else None

    async def _may(self, user: _User, attributes: Mapping[str, object]) -> bool:
        who = {"user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra}
        return (await self._ask(_ACCESS_REVIEWS, {**who, **attributes})).allowed

    async def _ask(self, path: str, spec: dict[str, object]) -> _Status:
        answer = await self._api.post(path, {"spec": spec})
        try:
            return msgspec.json.decode(answer, type=_Review).status
        except msgspec.DecodeError as error:
            raise RequestFailed(f"cannot read the answer to {path}: {error}") from None


@asynccontextmanager
async def _patiently() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_PATIENCE):
            yield
    except TimeoutError:
        raise Unreachable(f"no review in {_PATIENCE:g} s") from None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
