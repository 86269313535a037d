"""The dashboard's views, and how it tells what is old, unknown or cut, in headless Chromium."""

import asyncio
import json
import time
from contextlib import closing

import pytest
from aiohttp import web
from msgspec.structs import replace
from playwright.async_api import expect

from gpuyard.history.database import Database
from gpuyard.model import updates
from gpuyard.model.actions import Scale
from gpuyard.model.jobs import TimeLimit
from gpuyard.model.resources import GPU
from gpuyard.model.usage import Account, Charge
from gpuyard.sandbox import manifests
from gpuyard.sandbox.machines import SimulatedNode
from gpuyard.sandbox.model_server import SERVE
from gpuyard.web import response_cache
from gpuyard.web.views import starts
from tests.support import account
from tests.support.browser import FITS_ITS_WINDOW, MARKUP, find_chromium, open_browser, visiting
from tests.support.live import PATIENCE, eventually, or_left_out
from tests.support.made_up import StillLoop, busy_cluster, namespace_as_token
from tests.support.pages import fetch
from tests.support.yard import gang, node, pod, queue

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
async def browser():
    async with open_browser(or_left_out(find_chromium)) as opened:
        yield opened


async def test_a_job_is_found_and_opened_by_keyboard_and_the_link_can_be_shared(browser):
    loop = StillLoop(node("n0")).put(*(pod(8, name=f"sweep-{it}") for it in range(110)))
    for user in "ana", "bo", "cy":
        loop.put(*gang(2, name=f"{user}s-gang", gpus=8, stamped_user=user, created=1.0))
    async with loop.plan().served() as url, visiting(browser, url) as page:
        await expect(page.locator("#waiting")).to_contain_text("Not shown: 12 more waiting")
        await expect(page.locator("#waiting").get_by_role("link", name="s-gang")).to_have_count(3)
        for key in "Tab", "Tab", "Enter":
            await page.keyboard.press(key)
        await expect(page.locator("#listed")).to_contain_text("1 to 50 of 113 workloads")
        await page.get_by_role("link", name="Next").press("Enter")
        await expect(page.locator("#listed")).to_contain_text("51 to 100 of 113")
        await expect(page.get_by_role("link", name="Next")).to_be_focused()
        await page.get_by_label("Search by").press_sequentially("bo gang")
        await expect(page.locator("#listed tbody th")).to_have_text(["team/bos-gang Gang"])
        await page.reload()
        await expect(page.get_by_label("Search by")).to_have_value("bo gang")
        await page.get_by_role("link", name="team/bos-gang").press("Enter")
        await expect(page.locator("#subject")).to_contain_text("Expected startunknown")
        await expect(page.locator("#subject")).to_contain_text("2 pods created")


async def test_in_a_large_cluster_starts_are_estimated_on_request(browser, monkeypatch):
    monkeypatch.setattr(starts, "_MOST_PODS", 1)
    runs = pod(8, on="n0", started=time.time(), time_limit=TimeLimit(36_000), preemptible=False)
    loop = StillLoop(node("n0")).put(runs, pod(8, name="next")).plan()
    async with loop.served() as url, visiting(browser, f"{url}/#/workloads?q=next") as page:
        start = page.locator('[data-name="Expected start"]')
        await expect(start).to_have_text("unknown")
        assert loop.forecaster.made_at is None
        await page.get_by_role("button", name="Estimate starts").press("Enter")
        await expect(start).to_have_text("in 10 h")


async def test_every_view_fits_a_phone_and_keeps_text_as_text(browser):
    long, now = f"{MARKUP}{'x' * 200}", time.time()
    loop = StillLoop(node("n0"), queues=[queue(long, 4)])
    victim = pod(name=long, queue=long, stamped_user=long, on="n0", created=now - 9, started=now)
    loop.put(victim).plan().add_service(f"team/{long}", why=long)
    loop.audit.evicted(victim, MARKUP, long)
    loop.audit.scaled(Scale(f"team/{long}", 1, 2, (), ""), long, MARKUP, long)
    loop.bookkeeper.charges.append(
        Charge(Account(long, "team", long), now - 99, now - 9, 9, 0, 0, 9)
    )
    await loop.views.recorder.sample_services(now)
    options = {"width": 390, "color_scheme": "dark"}
    async with loop.served() as url, visiting(browser, url, **options) as page:

        async def shows(part, *texts):
            for text in long, *texts:
                await expect(page.locator(part)).to_contain_text(text, use_inner_text=True)
            await expect(page.locator("main img, #planted")).to_have_count(0)
            assert await page.evaluate(FITS_ITS_WINDOW)

        await shows("#decisions", "n0")
        for cell in "#queues [data-name=Wanted]", "#services [data-name=Latency]":
            box = await page.locator(cell).first.bounding_box()
            assert box["x"] + box["width"] <= 390
        for view, text in [
            ("Workloads", "1 pod evicted"),
            ("Queues", "Fair share unknown"),
            ("Services", "Scaling decision"),
        ]:
            await page.get_by_role("link", name=view, exact=True).click()
            await expect(page).to_have_title(f"{view} · gpuyard")
            await shows("main")
            await page.locator("tbody th a:visible").click()
            await shows("#subject", text)
        line = page.locator(".chart .series.first path").first
        await expect(line).to_have_css("stroke", "rgb(116, 166, 255)")
        await expect(page.locator(".chart .series.mark path")).to_have_count(3)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_the_age_is_in_view_five_seconds_after_the_server_hangs(browser, is_paused):
    hangs, has_hung, ends = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @web.middleware
    async def hanging(request, handler):
        if hangs.is_set():
            if request.path == "/api/summary":
                has_hung.set()
            await ends.wait()
        return await handler(request)

    async with (
        busy_cluster(20).served(middlewares=[hanging]) as url,
        visiting(browser, url) as page,
    ):
        try:
            await expect(page.get_by_role("status")).to_have_text("Live")
            if is_paused:
                await page.get_by_role("button", name="Pause").click()
            await page.locator("footer").scroll_into_view_if_needed()
            hangs.set()
            await asyncio.wait_for(has_hung.wait(), PATIENCE)
            await page.clock.set_fixed_time(time.time() + 5)  # The page's clock stops there.
            await expect(page.get_by_role("status")).to_contain_text("does not answer")
            await expect(page.locator("#age")).to_contain_text("s old")
            await expect(page.locator("#age")).to_be_in_viewport()
            await expect(page.locator("#totals")).not_to_be_in_viewport()
        finally:
            ends.set()


async def test_what_is_not_known_is_not_zero_and_a_silent_api_server_ages_it(browser, monkeypatch):
    monkeypatch.setattr(response_cache, "_FRESH_FOR", 0)
    loop = StillLoop()
    loop.is_known = False
    async with loop.served() as url, visiting(browser, url) as page:
        await expect(page.get_by_role("status")).to_contain_text("Not known yet")
        for part in "totals attention no-nodes queues waiting services pools decisions".split():  # noqa: SIM905
            await expect(page.locator(f"#{part}")).to_have_text("Not known yet.")
        loop.is_known, loop.hung_since = True, time.time() - 600
        await expect(page.locator("#connection")).to_contain_text("These figures are 10 min old.")


async def test_a_fault_on_a_busy_node_is_on_the_first_screen_and_leads_to_that_node(browser):
    failing = replace(node("n150", gpus=7), capacity={GPU: 8})
    queues = [queue("org"), queue("vision", parent="org")]
    loop = StillLoop(*(node(f"n{it}") for it in range(300)), queues=queues)
    loop.put(pod(8, on="n150", queue="vision"), pod(0.75, on="n7", namespace="lab"))
    loop.apply(updates.PutNode(failing)).plan()
    async with loop.served() as url, visiting(browser, url) as page:
        fault = page.locator("#attention li", has_text="only 7 of its 8")
        await expect(fault).to_be_in_viewport()
        await fault.get_by_role("link").click()
        await expect(page.locator("#details h3")).to_have_text("n150")

        await page.get_by_label("Filter").fill("")
        await page.hover("#map", position={"x": 5, "y": 30})
        await page.get_by_label("Filter").fill("org")
        await expect(page.locator("#legend button")).to_have_text(["Vvision 8"])
        await expect(page.locator("#details h3")).to_have_text("n150")
        await page.get_by_label("Filter").fill("ns/lab")
        await expect(page.locator("#legend button").first).to_have_text("Lns/lab 0.75")
        await expect(page.locator("#details h3")).to_have_count(0)


async def test_a_large_team_that_comes_ninth_has_one_colour_in_every_tab(browser, monkeypatch):
    monkeypatch.setattr(response_cache, "_FRESH_FOR", 0)
    small = [pod(namespace=f"t{it}", on="n0") for it in range(8)]
    loop = StillLoop(node("n0"), node("n1")).put(*small).plan()

    async def colours(page, count):
        entries = page.locator("#legend button", has_text="ns/")
        await expect(entries).to_have_count(count)
        read = "all => all.map((it) => [it.name, it.firstChild.style.background])"
        return dict(await entries.evaluate_all(read))

    async with loop.served() as url, visiting(browser, url) as first:
        before = await colours(first, 8)
        loop.put(pod(8, namespace="big", on="n1")).plan()
        after = await colours(first, 9)
        assert before.items() < after.items() and len(set(after.values())) == 9
        async with visiting(browser, url) as second:
            assert await colours(second, 9) == after


async def test_a_token_is_asked_for_and_kept_only_in_memory(browser):
    loop = StillLoop().put(pod(name="ours", namespace="lab"), pod(name="theirs")).plan()
    async with (
        loop.served(middlewares=[namespace_as_token]) as url,
        visiting(browser, f"{url}/#/workloads", refusals=[401]) as page,
    ):
        urls = []
        page.on("request", lambda request: urls.append(request.url))
        await expect(page.get_by_label("Token")).to_be_focused()
        await page.keyboard.type("expired\n")
        await expect(page.get_by_role("alert")).to_contain_text("does not accept")
        await page.keyboard.type(" lab\n")
        await expect(page.locator("#listed tbody th")).to_have_text(["lab/ours Pod"])
        await expect(page.locator("#listed")).to_contain_text("workloads: 1 in ns/(hidden")
        assert await page.context.storage_state() == {"cookies": [], "origins": []}
        assert await page.evaluate("sessionStorage.length") == 0
        assert urls and not any("lab" in each for each in [*urls, page.url])
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()
        await page.add_init_script(
            "Object.defineProperty(window, 'isSecureContext', {value: false})"
        )
        await page.reload()
        await expect(page.get_by_role("alert")).to_contain_text("only over HTTPS")
        await expect(page.get_by_label("Token")).to_be_disabled()
        await expect(page.get_by_text("lab/ours")).to_have_count(0)


async def test_the_views_of_a_live_cluster(browser, live, tmp_path):
    owner = await live.other_namespace("owner")
    await live.add_queue("borrower")
    await owner.add_queue("owner", guarantee={"gpu": 8})
    history = f"sqlite:///{tmp_path}/history.db"
    flags = [f"--history={history}", "--scrape-interval=250ms"]
    await live.start(SimulatedNode("n0"), flags=flags)
    server = manifests.pod("chat", gpus=0, annotations={SERVE: "triton-50ms"})
    await live.create(
        manifests.job(manifests.pod("sweep", gpus=8)),
        manifests.deployment(server, 1),
        manifests.scaler("chat", minReplicas=2, maxReplicas=2, slo={"latency": "1s"}),
    )
    await live.until_running("sweep")
    await owner.create(manifests.pod("train", gpus=8))
    await owner.until_running("train")
    await live.until_waiting("sweep")
    url, ours = live.sandbox.controller_address, live.namespace

    async with visiting(browser, f"{url}/#/workloads?q=sweep") as page:
        await page.get_by_role("link", name=f"{ours}/sweep").click()
        subject = page.locator("#subject")
        await expect(subject).to_contain_text(f"to make room for {owner.namespace}/trainReclaimed")
        await expect(subject).to_contain_text("Place in line1")
        await expect(page.locator("#findings")).to_contain_text("Fix:")
        await subject.get_by_role("link", name="borrower").click()
        await expect(subject.locator("tbody th")).to_contain_text([ours, "Total"])
        await expect(subject.locator("tbody td").last).to_have_text("unknown")
        await page.goto(f"{url}/#/services/{ours}/chat")
        await expect(subject).to_contain_text("+1ScaledUp")

    binding = {
        "metadata": {"name": "view"},
        "roleRef": {"kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": ours}],
    }
    await live.api.post(
        f"/apis/rbac.authorization.k8s.io/v1/namespaces/{ours}/rolebindings", binding
    )
    token = await account.token_of(live.sandbox, ours, "default")
    _, text = await fetch(f"{url}/api/why?namespace={ours}&subject=job/sweep", token)
    assert json.loads(text)["report"]["findings"] and owner.namespace not in text

    await owner.delete("train")
    await live.until_running("sweep")
    with closing(Database(history)) as stored:
        await eventually(lambda: bool(stored.ended_jobs(0, owner.namespace, None, None, 1)))
    live.kill_processes()
    await live.start(flags=flags)
    gone = f"{live.sandbox.controller_address}/api/workload?namespace={owner.namespace}&name=train"

    async def told():
        return [each["what"] for each in json.loads((await fetch(gone))[1]).get("events", [])]

    await eventually(told, ["Created", "Started", "Cancelled"])
