"""The dashboard and replay's report, in headless Chromium."""

from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace
from playwright.async_api import expect

from gpuyard.model import updates
from gpuyard.model.gpus import GPU_MODEL
from gpuyard.model.nodes import ZONE
from gpuyard.web import response_cache
from tests.support.browser import FITS_ITS_WINDOW, MARKUP, find_chromium, open_browser, visiting
from tests.support.command import gpuyard
from tests.support.live import PATIENCE, eventually, or_left_out
from tests.support.made_up import StillLoop, busy_cluster
from tests.support.yard import node, pod

COLOUR_UNDER_CURSOR = """() => {
  const [map, at] = ["map", "cursor"].map((id) => document.getElementById(id));
  const pixel = map.getContext("2d").getImageData(at.offsetLeft + 2, at.offsetTop + 5, 1, 1).data;
  return pixel[3] == 255 ? `rgb(${pixel.slice(0, 3).join(", ")})` : "dimmed";
}"""

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
async def browser():
    async with open_browser(or_left_out(find_chromium)) as opened:
        yield opened


@asynccontextmanager
async def dashboard(browser, loop, **options):
    async with loop.served() as url, visiting(browser, url, **options) as page:
        await expect(page.get_by_role("status")).to_have_text("Live")
        yield page


def legend(page, name):
    return page.locator("#legend").get_by_role("button", name=name)


async def is_painted_as(page, name):
    swatch = legend(page, name).locator(".swatch")
    await expect(swatch).to_have_css("background-color", await page.evaluate(COLOUR_UNDER_CURSOR))


async def test_every_part_of_a_small_cluster_is_shown(browser):
    async with dashboard(browser, busy_cluster(20)) as page:
        for part, text in {
            "totals": "139.42of 159",
            "queues": "language254004160",
            "waiting": "Gang pretrain-70b needs 2 pods placed together",
            "services": "620 ms is over 500 ms",
            "pools": "110.08",
            "decisions": "Scaled Deployment assistant from 10 to 12",
            "map-note": "the kubelet picks the device index",
        }.items():
            await expect(page.locator(f"#{part}")).to_contain_text(text)
        await expect(page.locator("#no-dcgm")).to_be_hidden()

        await page.get_by_label("Kind of decision").select_option("eviction")
        await expect(page.locator("#decisions tbody tr")).to_contain_text(["Reclaimed"])
        await page.hover("#map", position={"x": 10, "y": 50})
        await expect(page.locator("#details .chosen")).to_contain_text("MIG 3g.20gb · chat")


async def test_it_works_by_keyboard_alone(browser):
    loop = StillLoop(node("n1"), node("n2"), node("n10", cordoned=True))
    async with dashboard(browser, loop.put(pod(1, name="train", on="n1")).plan()) as page:

        async def press(*keys):
            for key in keys:
                await page.keyboard.press(key)

        await press(*["Tab"] * 11)
        await expect(page.locator("#map")).to_be_focused()
        await expect(page.locator("#details .chosen")).to_contain_text("team/train")
        await is_painted_as(page, "ns/team")
        await press("ArrowRight")
        await expect(page.locator("#details .chosen")).to_have_text("7 cards free")
        await press(*["ArrowRight"] * 7)
        await expect(page.locator("#details h3")).to_have_text("n2")
        await press("End")
        await expect(page.locator("#details")).to_contain_text("n10Cordoned")

        await press("Shift+Tab", "Shift+Tab", "Enter")
        await expect(legend(page, "Free 15")).to_be_focused()
        assert await page.evaluate(COLOUR_UNDER_CURSOR) == "dimmed"
        await press("Enter", "Shift+Tab", "Shift+Tab", "ArrowRight")
        await expect(legend(page, "Use unknown 1")).to_be_visible()
        await expect(page.locator("#no-dcgm")).to_be_visible()
        await press("ArrowRight")
        await is_painted_as(page, "Cordoned 8")


async def test_it_follows_dark_mode_and_fits_a_phone(browser):
    async with dashboard(browser, busy_cluster(20), width=390) as page:
        await page.focus("#map")
        await page.keyboard.press("End")
        await page.get_by_text("Health", exact=True).click()
        light = await page.evaluate(COLOUR_UNDER_CURSOR)
        await page.emulate_media(color_scheme="dark")
        await expect(page.locator("body")).to_have_css("background-color", "rgb(16, 19, 24)")

        async def is_repainted():
            return await page.evaluate(COLOUR_UNDER_CURSOR) != light

        await eventually(is_repainted)
        assert await page.evaluate(FITS_ITS_WINDOW)


async def test_a_large_cluster_is_one_canvas_and_the_filter_finds_a_node(browser):
    async with dashboard(browser, busy_cluster(1000)) as page:
        assert await page.locator(":not(#waiting *)").count() < 600
        assert (await page.locator("#map").bounding_box())["height"] < 600
        await page.get_by_text("Health", exact=True).click()
        await page.get_by_label("Filter").fill("gpu-981")
        await expect(page.locator("#legend button")).to_contain_text(
            ["Quarantined 7", "allocatable 1"]
        )
        await page.focus("#map")
        await expect(page.locator("#details")).to_contain_text("It takes no GPU pods")
        await page.get_by_label("Filter").fill("nowhere")
        await expect(page.get_by_text("No node matches.")).to_be_visible()


async def test_users_text_stays_text(browser):
    loop = StillLoop(node(MARKUP, labels={GPU_MODEL: MARKUP, ZONE: MARKUP}))
    running = pod(8, name=MARKUP, namespace=MARKUP, on=MARKUP)
    loop.put(running, waiting := replace(running, uid="late", assignment=None)).plan()
    loop.tell(waiting.uid, MARKUP, MARKUP)
    loop.add_service(f"a/{MARKUP}", why=MARKUP)
    loop.add_pool(MARKUP, MARKUP, 1, 1.0)
    loop.audit.evicted(running, MARKUP, MARKUP)
    async with dashboard(browser, loop) as page:
        await page.focus("#map")
        for part in "legend", "details", "queues", "waiting", "services", "pools", "decisions":
            await expect(page.locator(f"#{part}")).to_contain_text(MARKUP)
        await expect(page.locator("main img, #planted")).to_have_count(0)


async def test_it_follows_the_cluster_and_says_when_it_cannot(browser, monkeypatch):
    monkeypatch.setattr(response_cache, "_FRESH_FOR", 0)
    loop = StillLoop(is_shadow=True)
    async with (
        AsyncExitStack() as server,
        visiting(browser, await server.enter_async_context(loop.served())) as page,
    ):
        await expect(page.get_by_text("No node offers GPUs.")).to_be_visible()
        await expect(page.get_by_text("Shadow mode")).to_be_visible()
        loop.apply(updates.PutNode(node("n0")))
        loop.is_ready = False
        await expect(legend(page, "Free 8")).to_be_visible()
        await expect(page.get_by_role("status")).to_contain_text("not complete")

        await page.get_by_role("button", name="Pause").click()
        await expect(page.get_by_role("status")).to_contain_text("paused")
        await server.aclose()
        await page.get_by_role("button", name="Pause").click()
        await expect(page.get_by_role("status")).to_contain_text("does not answer")
        await expect(legend(page, "Free 8")).to_be_visible()


async def test_replays_report_draws_its_charts_and_keeps_text_as_text(browser, tmp_path):
    (tmp_path / "nodes.csv").write_text("name,gpus\nn1,2\n")
    jobs = f"a,0,600,2,red\nb,60,300,1,{MARKUP}\n{MARKUP},90,300,4,red\n"
    (tmp_path / "jobs.csv").write_text(f"name,submit,duration,gpus,queue\n{jobs}")
    files = (f"--{name}={tmp_path / name}.csv" for name in ("nodes", "jobs"))
    done = gpuyard("replay", *files, "--policy=gpuyard,fifo", f"--out={tmp_path}")
    assert done.returncode == 0, done.stderr
    async with visiting(browser, (tmp_path / "report.html").as_uri(), width=390) as page:
        await expect(page.locator("thead").first).to_contain_text("fifo")
        line = await page.get_by_role("img").first.locator("path.line").last.bounding_box()
        assert line["width"] > 100
        for each in await page.locator("path.line").all():
            await expect(each).to_have_css("stroke-opacity", "1")
        first = await page.locator("p > b").first.evaluate("it => getComputedStyle(it).color")
        on_top = page.get_by_role("img").first.locator(".series path.line").last
        await expect(on_top).to_have_css("stroke", first)
        await expect(page.locator("dt").first).to_have_text(MARKUP)
        await expect(page.locator("img, #planted")).to_have_count(0)
        assert await page.evaluate(FITS_ITS_WINDOW)
