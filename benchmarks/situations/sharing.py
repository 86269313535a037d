"""Situations in which the question is whose pods run."""

import asyncio
import random
import re
from itertools import count

from benchmarks.plane import PODS
from benchmarks.schedulers.scheduler import Work
from benchmarks.situations.features import HIGH, JOBS, LOW, Feature
from benchmarks.situations.placing import run_foreign
from benchmarks.situations.situation import SPEECH, VISION, situation
from benchmarks.situations.stage import WORK, Stage, Wrong, pods, work
from gpuyard.kube.client.rest import ApiError
from gpuyard.sandbox.kubelet import RUN_FOR, STOP_AFTER
from gpuyard.sandbox.machines import gpu_nodes

GANG_ACTIONS = [Feature.VOLCANO_GANG_ACTIONS]
NEVER_RECLAIMED = "the owner never gets its GPUs"
STREAM_SPEED = 1200
HOUR = 3600 / STREAM_SPEED
# A time of creation is in whole seconds.
CLEARLY_LATER = 2.0


async def reclaim(stage: Stage, claim: Work, borrowed: Work, needed: int) -> None:
    """Submit work inside a guarantee. It must run, and cost only the pods that it needs."""
    await stage.submit(claim)
    has_run = await stage.happens(lambda: stage.all_run(claim))
    await stage.settle()
    if (evicted := len(stage.evicted(borrowed))) > needed:
        raise Wrong(f"{evicted} pods are evicted where {needed} would do")
    if not has_run:
        raise Wrong(NEVER_RECLAIMED)


@situation(
    "Idle GPUs are lent, and come back when their owner does.",
    gpu_nodes(2),
    speech=8,
    tries=GANG_ACTIONS,
)
async def idle_gpus_are_lent_and_come_back(stage: Stage) -> None:
    await stage.submit(backlog := work("backlog", VISION, pods(20)))
    if not await stage.happens(lambda: len(stage.running(backlog)) == 16):
        raise Wrong(f"the borrower gets {len(stage.running(backlog))} of 16 GPUs")
    await reclaim(stage, work("owner", SPEECH, pods(8)), backlog, 8)


@situation(
    "Inference arrives. The youngest Job yields, and resumes though it has no retry.",
    gpu_nodes(1),
    tries=GANG_ACTIONS,
)
async def youngest_job_yields_and_resumes(stage: Stage) -> None:
    jobs = {name: work(name, VISION, pods(1, 2, priorityClassName=LOW)) for name in "acdb"}
    for name, each in jobs.items():
        await asyncio.sleep(CLEARLY_LATER if name == "b" else 0)
        await stage.api.post(JOBS, stage.scheduler.as_job(each))
        await stage.until_running(each, "a Job never starts")
    serving = pods(1, 2, keys={"serving": "true"}, priorityClassName=HIGH)
    await stage.submit(inference := work("inference", VISION, serving))
    await stage.until_running(inference, "inference waits")
    if (victims := [name for name, each in jobs.items() if stage.evicted(each)]) != ["b"]:
        raise Wrong("an older Job yields" if len(victims) == 1 else f"{len(victims)} Jobs yield")
    await stage.finish(*stage.running(inference))
    await stage.until_running(jobs["b"], "the Job never resumes", patience=30)


@situation(
    "Protected training yields to neither reclaim nor priority.",
    gpu_nodes(2),
    speech=8,
    needs=[Feature.KUEUE_HIGHEST_PRIORITY],
    tries=GANG_ACTIONS,
)
async def protected_work_stays(stage: Stage) -> None:
    (plain,) = pods(1, 8, priorityClassName=LOW)
    await stage.run(work("ordinary", VISION, [plain]))
    await asyncio.sleep(CLEARLY_LATER)
    await stage.run(training := work("training", VISION, [stage.scheduler.protected(plain)]))
    await stage.submit(owner := work("owner", SPEECH, pods(1, 8, priorityClassName=HIGH)))
    await stage.until_running(owner, NEVER_RECLAIMED)
    await stage.submit(work("urgent", VISION, pods(1, 8, priorityClassName=HIGH)))
    await stage.settle()
    if stage.evicted(training):
        raise Wrong("it is evicted")


async def keep_small_jobs_waiting(stage: Stage) -> None:
    lengths, stream = random.Random(0), list[Work]()
    for number in count():
        stream = [each for each in stream if not stage.bound(each)]
        if len(stream) < 4:
            length = {RUN_FOR: f"{round(1000 * HOUR * lengths.uniform(0.3, 0.7))}ms"}
            stream.append(work(f"small-{number}", VISION, pods(1, annotations=length)))
            await stage.submit(stream[-1])
        await asyncio.sleep(0.02)


@situation(
    "A two-node gang starts despite an endless stream of small jobs, and short work backfills.",
    gpu_nodes(2, 4),
    speed=STREAM_SPEED,
    needs=[Feature.VOLCANO_SLA, Feature.KUEUE_STRICT_FIFO],
    lacking=["KAI"],
)
async def large_gang_does_not_starve(stage: Stage) -> None:
    await stage.run(
        long := work("long", VISION, pods(1, keys={"expected-runtime": f"{4 * HOUR}s"}))
    )
    stage.tasks.create_task(keep_small_jobs_waiting(stage))
    await asyncio.sleep(HOUR / 2)
    await stage.submit(train := work("train", VISION, pods(2, 4), minimum=2))
    await asyncio.sleep(2.5 * HOUR)
    brief = pods(1, keys={"preemptible": "true"}, annotations={RUN_FOR: f"{HOUR / 6}s"})
    await stage.api.post(JOBS, stage.scheduler.as_job(short := work("short", SPEECH, brief)))
    has_backfilled = await stage.happens(lambda: stage.bound(short), patience=HOUR)
    await stage.finish(*stage.running(long))
    await stage.until_running(train, "the gang starves", patience=3 * HOUR)
    if not has_backfilled:
        raise Wrong("nothing backfills")


@situation(
    "Victims that come straight back do not retake the GPUs that they freed.",
    gpu_nodes(1),
    speech=4,
    tries=GANG_ACTIONS,
)
async def freed_gpus_are_the_preemptors(stage: Stage) -> None:
    stopping = ({STOP_AFTER: f"{0.1 + 0.6 * rank:.1f}s"} for rank in range(4))
    ranks = [pods(1, 2, annotations=each, priorityClassName=HIGH)[0] for each in stopping]
    await stage.run(borrowed := work("borrowed", VISION, ranks))
    stage.replace_evicted(borrowed)
    await reclaim(stage, work("owner", SPEECH, pods(1, 4, priorityClassName=LOW)), borrowed, 2)


@situation(
    "Two queues each want 6 of 8 GPUs. They do not evict each other in turn.",
    gpu_nodes(1),
    speech=4,
    tries=GANG_ACTIONS,
)
async def queues_do_not_evict_each_other_in_turn(stage: Stage) -> None:
    first, second = work("one", VISION, pods(2, 3)), work("two", SPEECH, pods(2, 3))
    await stage.run(first)
    await stage.submit(second)
    for each in first, second:
        stage.replace_evicted(each)
    has_run = await stage.happens(lambda: stage.running(second))
    await stage.settle()
    if len(stage.evicted(first) + stage.evicted(second)) > 1:
        raise Wrong("they evict each other")
    if not has_run:
        raise Wrong(NEVER_RECLAIMED)


@situation(
    "Evictions would free 8 scattered GPUs for an 8-GPU pod. Nobody is evicted.",
    gpu_nodes(2),
    vision=0,
    speech=8,
    tries=GANG_ACTIONS,
)
async def nobody_is_evicted_in_vain(stage: Stage) -> None:
    foreign = [await run_foreign(stage, f"on-{it}", it, 4) for it in ("gpu-1", "gpu-2")]
    await stage.run(borrowed := work("borrowed", VISION, pods(4, 2)))
    await stage.submit(owner := work("owner", SPEECH, pods(1, 8)))
    await stage.settle()
    if evicted := stage.evicted(borrowed):
        raise Wrong(f"{len(evicted)} pods are evicted in vain")
    await stage.finish(*stage.running(foreign[0]))
    await stage.until_running(owner, "it never reclaims, even once that would help")


@situation(
    "An elastic job of 11 pods loses one when one GPU is reclaimed.",
    gpu_nodes(1, 11),
    speech=1,
    tries=[*GANG_ACTIONS, Feature.KUEUE_SEPARATE_PODS],
)
async def elastic_job_loses_one_pod(stage: Stage) -> None:
    await stage.scheduler.submit_elastic(elastic := work("elastic", VISION, pods(11), minimum=1))
    await stage.until_running(elastic, "it never grows to 11")
    await reclaim(stage, work("owner", SPEECH, pods(1)), elastic, 1)


@situation(
    "Three replicas have a disruption budget of two. Reclaiming two GPUs takes at most one.",
    gpu_nodes(1, 3),
    vision=0,
    speech=3,
    needs=[Feature.VOLCANO_PDB],
    lacking=["KAI", "Kueue"],
)
async def disruption_budget_holds(stage: Stage) -> None:
    budget = {"minAvailable": 2, "selector": {"matchLabels": {WORK: "replicas"}}}
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    await stage.api.post(budgets, {"metadata": {"name": "replicas"}, "spec": budget})
    await stage.run(replicas := work("replicas", VISION, pods(3)))
    await stage.settle()
    await stage.submit(work("large", SPEECH, pods(1, 2)))
    await stage.settle()
    if (evicted := len(stage.evicted(replicas))) > 1:
        raise Wrong(f"{evicted} replicas go")
    await reclaim(stage, work("small", SPEECH, pods(1)), replicas, 1)


@situation(
    "A victim never finishes terminating. The preemptor starts on another node.",
    gpu_nodes(2, 4),
    vision=0,
    speech=4,
    speed=120,
    needs=[Feature.KUEUE_PODS_READY],
    tries=GANG_ACTIONS,
)
async def stuck_victim_is_planned_around(stage: Stage) -> None:
    stuck = pods(2, 4, annotations={STOP_AFTER: "never"}, terminationGracePeriodSeconds=1)
    await stage.run(borrowed := work("borrowed", VISION, stuck))
    await stage.submit(owner := work("owner", SPEECH, pods(1, 4)))
    stage.replace_evicted(owner)
    if not await stage.happens(lambda: stage.evicted(borrowed)):
        raise Wrong(NEVER_RECLAIMED)
    for other in stage.running(borrowed):
        await stage.api.patch(other.path, {"metadata": {"annotations": {STOP_AFTER: "0s"}}})
    await stage.until_running(owner, "it still waits after 40 minutes", patience=20)


async def must_wait_and_say(stage: Stage, team: str, words: str) -> None:
    """Submit a gang to a queue that it may not use. A refusal that gives the reason will do."""
    try:
        await stage.submit(stray := work("stray", team, pods(2), minimum=2))
    except ApiError as refusal:
        told = str(refusal)
    else:
        await stage.settle()
        if stage.bound(stray):
            raise Wrong("it runs")
        told = await stage.told(*filter(None, [PODS, stage.scheduler.groups]))
    if not re.search(words, told, re.IGNORECASE):
        raise Wrong("it waits, and nothing says why")


@situation(
    "Work for a queue that does not exist does not run, and says why.",
    gpu_nodes(1),
    needs=[Feature.VOLCANO_WEBHOOK],
)
async def missing_queue_is_named(stage: Stage) -> None:
    await must_wait_and_say(stage, "misspelt", "misspelt")


@situation("Work for another team's queue does not run, and says why.", gpu_nodes(1), speech=4)
async def other_teams_queue_is_refused(stage: Stage) -> None:
    await stage.scheduler.keep_for(SPEECH, "speech")
    await stage.settle()
    await must_wait_and_say(stage, SPEECH, "namespace")


@situation(
    "A node goes, and the guarantees exceed the cluster. The queues say so, and carry on.",
    gpu_nodes(2),
    speech=8,
    lacking=["KAI", "Volcano", "Kueue"],
)
async def unbacked_guarantees_are_reported(stage: Stage) -> None:
    await stage.scheduler.sandbox.remove_node("gpu-2")
    await stage.run(*(work(team, team, pods(4)) for team in (VISION, SPEECH)))
    await stage.settle()
    told = await stage.told(stage.scheduler.queues)
    if not re.search("shr[ui]nk|exceed|more than|overcommit", told, re.IGNORECASE):
        raise Wrong("nothing says so")


@situation(
    "Two queues are made each other's parent. That is refused or reported, and the rest carry on.",
    gpu_nodes(1),
    needs=[Feature.KAI_QUEUE_WEBHOOK, Feature.VOLCANO_WEBHOOK],
)
async def circle_of_parents_is_reported(stage: Stage) -> None:
    scheduler, speech = stage.scheduler, f"{stage.scheduler.queues}/{SPEECH}"
    hen = await scheduler.add_group("hen", None)
    await stage.settle()
    egg = await scheduler.add_group("egg", "hen")
    await stage.settle()
    try:
        await scheduler.set_parent(speech, "egg")
        await scheduler.set_parent(hen, "egg")
    except ApiError:
        is_told = True
    else:
        await stage.settle()
        is_told = bool(
            re.search("cycl|circ|loop|ancestor", await stage.told(hen, egg, speech), re.IGNORECASE)
        )
    await stage.submit(other := work("other", VISION, pods(1)))
    await stage.until_running(other, "no queue's work starts")
    if not is_told:
        raise Wrong("nothing says so")


@situation(
    "A team submits 1,000 pods. As GPUs come free, it gets half and its equal gets half.",
    gpu_nodes(2),
    vision=4,
    speech=4,
    period=1,
    needs=[Feature.KUEUE_FAIR_SHARING],
)
async def flood_gets_only_its_share(stage: Stage) -> None:
    await stage.submit(flood := work("flood", VISION, pods(1000)))
    await stage.happens(lambda: len(stage.running(flood)) == 16, patience=120)
    first = stage.running(flood)
    await stage.submit(equal := work("equal", SPEECH, pods(16)))
    if not await stage.happens(lambda: len(stage.running(equal)) >= 4, patience=120):
        raise Wrong(NEVER_RECLAIMED)
    await stage.finish(*first)
    await stage.happens(lambda: len(stage.running(flood) + stage.running(equal)) == 16, patience=60)
    await stage.settle()
    if (left := len(stage.running(equal))) < 8:
        raise Wrong(f"its equal gets {left} of 16 GPUs")
