import asyncio
from contextlib import asynccontextmanager

from gpuyard.kube.client import watch
from gpuyard.kube.objects import Fields, Object
from tests.support.live import eventually


class Count(Fields):
    count: str = ""


class Settings(Object):
    data: Count | None = None


class Strict(Object):
    data: dict[str, int] = {}  # noqa: RUF012


@asynccontextmanager
async def following(live, kind):
    seen, synced = {}, asyncio.Event()

    def on_change(old, new):
        seen[(new or old).metadata.name] = new

    path, labelled = f"{live.path}/configmaps", {"labelSelector": "mine"}
    task = asyncio.create_task(
        watch.follow(live.api, path, kind, on_change, lambda _: synced.set(), labelled)
    )
    await synced.wait()
    try:
        yield seen
    finally:
        task.cancel()


async def add(live, name, **data):
    body = {"metadata": {"name": name, "labels": {"mine": ""}}, "data": data}
    await live.api.post(f"{live.path}/configmaps", body)


async def test_list_is_read_to_its_last_page(live, monkeypatch):
    monkeypatch.setattr(watch, "PAGE_SIZE", 2)
    for name in "abcde":
        await add(live, name)
    async with following(live, Settings) as seen:
        assert sorted(seen) == list("abcde")


async def test_object_of_a_megabyte_comes_through_the_watch(live):
    async with following(live, Settings) as seen:
        await add(live, "large", count="9" * 10**6)
        await eventually(lambda: "large" in seen)
        assert len(seen["large"].data.count) == 10**6


async def test_object_that_cannot_be_decoded_is_skipped_alone(live, caplog):
    async with following(live, Strict) as seen:
        await add(live, "odd", count="eight")
        await add(live, "plain")
        await eventually(lambda: list(seen), ["plain"])
    assert f"Skipping {live.namespace}/odd" in caplog.text
