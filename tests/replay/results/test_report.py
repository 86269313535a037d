"""The report, as somebody who was mailed it reads it: on a phone, in the dark and on paper."""

import random
import re

import numpy as np
import pytest

from gpuyard.replay.results import terms, timelines
from gpuyard.replay.simulation.policies import POLICIES
from tests.support.browser import find_chromium, open_browser, visiting
from tests.support.live import or_left_out
from tests.support.replays import POOL, Replays

A4_LESS_MARGINS = 688
LONG = "foundation-models-multimodal-pretraining-research-emea-{:02}"
# The rate jumps at 10 minutes, and no request comes from 20 to 40.
RATES = "time,requests_per_second\n0,5\n600,5\n601,60\n900,60\n901,5\n1200,5\n1201,0\n2400,0\n"
RATES += "2401,5\n3000,5\n"
SERVICE = "{name: chat, rates: rates.csv, profile: triton-50ms, slo: {latency: 500ms}}"
FLAWS = """() => {
  const flaws = [], seen = (it) => it.checkVisibility() && !it.closest("details:not([open])");
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((it) => it / 255)
    .map((it) => it < 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4)
    .reduce((sum, it, n) => sum + it * [0.2126, 0.7152, 0.0722][n], 0.05);
  const paper = light(getComputedStyle(document.body).backgroundColor);
  const texts = document.querySelectorAll("td, th, li, p, b, dd, figcaption, svg text");
  for (const it of [...texts].filter((it) => seen(it) && it.textContent.trim())) {
    const box = it.getBoundingClientRect(), style = getComputedStyle(it), drawn = it.getScreenCTM;
    const ink = light(drawn ? style.fill : style.color);
    const size = parseFloat(style.fontSize) * (drawn ? it.getScreenCTM().a : 1);
    if (box.left < 0 || box.right > innerWidth + 0.5) flaws.push(`cut off: ${it.textContent}`);
    if (size < 10.5) flaws.push(`${size} px: ${it.textContent}`);
    if (Math.max(ink / paper, paper / ink) < 4.5) flaws.push(`faint: ${it.textContent}`);
  }
  return flaws.slice(0, 5);
}"""
# Each line's points, read off its chart's own axes.
READ_OFF = """(figure) => {
  const scale = (axis, along) => {
    const ticks = [...figure.querySelectorAll(`.axis.${axis} .guides`)].map((it) =>
      [it.querySelector("path").getBBox()[along], +it.textContent.replaceAll(",", "")]);
    const [[a, low], [b, high]] = [ticks[0], ticks.at(-1)];
    return axis == "y" && figure.textContent.includes("logarithmic")
      ? (at) => low * (high / low) ** ((at - a) / (b - a))
      : (at) => low + (at - a) * (high - low) / (b - a);
  };
  const [x, y] = [scale("x", "x"), scale("y", "y")];
  return [...figure.querySelectorAll(".series:not(.of-target) path")].map((path) =>
    [...path.getAttribute("d").matchAll(/(-?[\\d.]+) (-?[\\d.]+)/g)]
      .map((it) => [x(it[1]), y(it[2])]));
}"""


@pytest.fixture(scope="module")
async def browser():
    async with open_browser(or_left_out(find_chromium)) as opened:
        yield opened


@pytest.fixture
def replays(tmp_path):
    return Replays(tmp_path)


def forty_queues():
    chance = random.Random(1)
    rows = (
        f"j{n},2026-03-02T{9 + n // 20:02}:{n % 20 * 3:02}:00Z,{chance.randint(5, 200)}m,"
        f"{chance.choice([1, 1, 2, 8])},{LONG.format(n % 40)}\n"
        for n in range(80)
    )
    return {"jobs.csv": "name,submit,duration,gpus,queue\n" + "".join(rows)}


@pytest.mark.parametrize(
    ("flags", "charts"),
    [
        (["--policy=gpuyard,stack,backfill,fifo,static"], 42),
        (["--policy=fifo,static", "--vary=nodes=2,4,6"], 4),
    ],
)
async def test_forty_long_names_can_be_read_on_a_phone_in_the_dark_and_on_a4(
    browser, replays, flags, charts
):
    replays.summary("{nodes: [{count: 4, gpus: 8}], jobs: jobs.csv}", flags, forty_queues())
    assert "2026-03-02 09:00 UTC" in replays.report()
    async with visiting(browser, (replays.out / "report.html").as_uri(), width=390) as page:
        assert await page.locator("figure:has(figcaption):has(b) svg").count() == charts
        papers = []
        for width, media, scheme in (
            (390, "screen", "light"),
            (390, "screen", "dark"),
            (A4_LESS_MARGINS, "print", "dark"),
        ):
            await page.set_viewport_size({"width": width, "height": 900})
            await page.emulate_media(media=media, color_scheme=scheme)
            assert await page.evaluate(FLAWS) == []
            papers.append(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert papers[0] == papers[2] != papers[1]


async def test_charts_show_peaks_steps_and_gaps_as_they_were_on_one_clock(browser, replays):
    files = {"rates.csv": RATES, "jobs.csv": "name,submit,duration,gpus\na,600,1200,3\n"}
    scenario = f"{{nodes: [{{gpus: 8}}], jobs: jobs.csv, services: [{SERVICE}]}}"
    summary = replays.summary(scenario, ["--policy=hpa"], files)
    async with visiting(browser, (replays.out / "report.html").as_uri()) as page:
        figures = await page.locator("figure").all()
        held, _, _, replicas, latency = [await each.evaluate(READ_OFF) for each in figures]
        titles = await page.locator("svg .title").all_text_contents()
    assert set(titles) == {"minutes since the first event"}
    assert np.round(held[0], 1).tolist()[1:5] == [[10, 0], [10, 3], [30, 3], [30, 0]]
    for line in *held, *replicas, *latency:
        assert (np.abs(np.diff(line, axis=0)).min(axis=1) < 1e-6).all()  # No part slopes.
    assert all(abs(y - round(y)) < 0.01 for _, y in replicas[0])
    overall = summary["policies"]["hpa"]["services"]["chat"]["latency"]["latency"]
    assert max(y for line in latency for _, y in line) >= overall > 3 * 0.5
    assert not any(line[0][0] < 30 < line[-1][0] for line in latency)


def test_a_busy_series_is_thinned_to_values_that_occurred_and_keeps_its_extremes():
    chance = np.random.default_rng(1)
    values = chance.integers(50, 60, 10_000).astype(float)
    values[[1234, 7777, 9000]] = 0, 99, np.nan
    series = timelines.Steps(np.arange(10_001.0), values)
    times, kept = timelines.thinned(series, np.linspace(0, 10_000, 101))
    assert len(kept) <= 400 and (times[0], times[-1]) == (0, 10_000)
    np.testing.assert_array_equal(kept, values[times[:-1].astype(int)])
    assert {1234, 7777, 9000} <= set(times)


def test_it_opens_with_what_was_compared_and_who_gains_and_loses(replays):
    jobs = "name,submit,duration,gpus,queue\na,0,1h,8,x\nb,1,1h,8,x\nc,2,1h,8,y\n"
    replays.summary(flags=["--policy=backfill,fifo"], files={"jobs.csv": jobs})
    opening = re.sub("<[^>]+>", "", replays.report().partition("<table")[0])
    for words in (
        "simulation of 3 jobs on 1 node with 8 GPUs",
        "covers 3 h, and the input gives no dates",
        terms.POLICIES["fifo"],
        "Under backfill, compared with fifo",
        "all jobs is about the same",
        "shorter for 1 of 2 queues: y (60 min against 120 min)",
        "longer for 1 of 2 queues: x (60 min against 30 min)",
    ):
        assert words in opening
    assert terms.POLICIES.keys() == {*POLICIES, "actual"}


def test_a_chart_that_is_left_out_is_named(replays):
    rows = "".join(f"j{n},0,{100 - n},1,q{n}\n" for n in range(62))
    files = {"jobs.csv": f"name,submit,duration,gpus,queue\n{rows}"}
    replays.summary(flags=["--policy=fifo"], files=files)
    assert "2 have no chart: q60, q61." in replays.report()
    files = {"pool.yaml": POOL.replace("pricePerHour: 10,", "")}
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, manifests: pool.yaml}"
    replays.summary(scenario, ["--policy=fifo", "--vary=nodeStartTime=1s,2s"], files)
    assert "no replay has a figure for them: Cost." in replays.report()


def test_gpus_held_at_the_end_are_not_compared_with_a_history_that_was_cut_short(replays):
    jobs = "name,submit,duration,gpus\na,0,,2\nb,0,50,1\n"
    runs = "job,start,end,outcome\na,0,,running\nb,0,50,finished\n"
    replays.summary(flags=["--policy=fifo"], files={"jobs.csv": jobs})
    assert "GPUs held at the end" in replays.report()
    scenario = "{nodes: [{gpus: 8}], jobs: jobs.csv, actual: runs.csv}"
    replays.summary(scenario, ["--policy=fifo"], {"runs.csv": runs})
    assert "GPUs held at the end" not in replays.report() and "Still running" in replays.report()
