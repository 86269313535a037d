"""The story in virtual time, for a machine that cannot run the sandbox."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from gpuyard.demo import script
from gpuyard.demo.narrator import GPUS, NODES, Holding, Narrator
from gpuyard.model.layouts import OPT_IN
from gpuyard.model.pools import NodeGroup, Pool
from gpuyard.model.queues import Queue
from gpuyard.model.readings import Measure
from gpuyard.model.resources import CARD
from gpuyard.model.services import Scaler, Slo
from gpuyard.model.units import format_duration
from gpuyard.replay.inputs.gpu_spec import equipped
from gpuyard.replay.model.history import History
from gpuyard.replay.model.trace import (
    Failure,
    Job,
    Scenario,
    ServiceTrace,
    Supply,
    machine,
    requirements_of,
)
from gpuyard.replay.model.traffic import Rates
from gpuyard.replay.simulation.simulator import replay
from gpuyard.simulation.profiles import shipped

_NODES = [machine(f"gpu-{number + 1}", GPUS) for number in range(NODES)]


# The story's jobs checkpoint, and its pictures are of the very moment at which something happens.
_scenario = partial(
    Scenario, checkpoint_interval=1800.0, grace_period=0.0, recreate_time=0.0, failure_backoff=0.0
)


def tell(narrator: Narrator) -> None:
    _gang_scene(narrator)
    _teams_scene(narrator)
    _scaling_scene(narrator)
    _burst_scene(narrator)
    _hardware_scene(narrator)
    narrator.say("To replay a longer history: gpuyard replay --out report")


def _gang_scene(narrator: Narrator) -> None:
    train = Job(
        name="train", submit=60, duration=3600, requirements=requirements_of(8 * CARD), pods=4
    )
    sweep = Job(
        name="sweep", submit=120, duration=300, requirements=requirements_of(2 * CARD), pods=5
    )

    def with_notebook(duration: float | None, *others: Job) -> History:
        notebook = Job(
            name="notebook", submit=0, duration=duration, requirements=requirements_of(CARD)
        )
        return replay(_scenario(nodes=_NODES, jobs=[notebook, *others]), "gpuyard")

    history = with_notebook(600, train, sweep)
    narrator.scene(script.GANGS)
    narrator.say(script.NOTEBOOK)
    narrator.show(_holdings(history, 0))

    narrator.say(script.GANG_WAITS)
    narrator.quote("train", with_notebook(None, train).records[1].why_waiting or "")

    narrator.say(script.SWEEP)
    narrator.show(_holdings(history, sweep.submit))

    start = history.records[1].runs[0].start
    narrator.say(f"After {format_duration(start)} both have ended, and train starts whole.")
    narrator.show(_holdings(history, start))


def _teams_scene(narrator: Narrator) -> None:
    def job(name: str, queue: str, submit: float, gpus: int) -> Job:
        return Job(
            name=name,
            queue=queue,
            submit=submit,
            duration=None,
            requirements=requirements_of(gpus * CARD),
        )

    jobs = [
        replace(job("pretrain", "speech", 0, 8), preemptible=False),
        *(job(f"sweep-{number}", "vision", 1, 2) for number in range(12)),
        job("finetune", "nlp", 60, 8),
        *(job(f"chat-{number}", "nlp-live", 120, 2) for number in range(2)),
    ]
    queues = [
        Queue(name=name, guarantee={"gpu": n * CARD}) for name, n in script.GUARANTEES.items()
    ]
    limit = {"gpu": script.SERVING_LIMIT * CARD}
    queues.append(Queue(name="nlp-live", pod_defaults={"serving": "true"}, serving_limit=limit))
    history = replay(_scenario(nodes=_NODES, jobs=jobs, queues=queues), "gpuyard")
    narrator.scene(script.TEAMS)
    for line, moment in (script.BORROWING, 1), (script.OWNER_RETURNS, 60), (script.INFERENCE, 120):
        narrator.say(line)
        narrator.show(_holdings(history, moment))
    narrator.say(script.PROTECTED)


def _scaling_scene(narrator: Narrator) -> None:
    sweep = Job(name="sweep", submit=0, duration=None, requirements=requirements_of(2 * CARD))
    narrator.scene(script.SCALING)
    scenario = _scenario(nodes=_NODES, jobs=[sweep] * 15, services=[_answer()])
    _tell_of_the_spike(narrator, scenario, script.QUIET, script.SPIKE, script.CALM)


def _burst_scene(narrator: Narrator) -> None:
    train = Job(name="train", submit=0, duration=None, requirements=requirements_of(2 * CARD))
    group = NodeGroup(name="h100", max_nodes=4, template=machine("", GPUS))
    scenario = _scenario(
        nodes=_NODES,
        jobs=[train] * 15,
        services=[_answer()],
        pools=[Pool(name="burst", consolidate_after=60, groups=(group,))],
        supplies={"burst/h100": Supply(start_time=20)},
        checkpoint_interval=None,
    )
    narrator.scene(script.BURST)
    _tell_of_the_spike(narrator, scenario, script.FULL, script.BURSTS, script.BACK)


def _hardware_scene(narrator: Narrator) -> None:
    narrator.scene(script.HARDWARE)
    narrator.say(script.SMALL_MODELS)
    a100 = equipped(machine("a100", 1, script.A100, labels={OPT_IN: "true"}), None, None)
    model = Job(
        name="model",
        submit=0,
        duration=None,
        requirements=requirements_of(CARD, mig=script.MIG_PROFILE),
    )
    records = replay(_scenario(nodes=[a100], jobs=[model] * 7), "gpuyard").records
    narrator.say(script.ON_ONE_CARD)
    narrator.show_card("a100", [record.job.name for record in records if record.runs])

    train = Job(
        name="train", submit=0, duration=3600, requirements=requirements_of(8 * CARD), pods=2
    )
    failure = Failure("gpu-1", gpu=3, since=600, until=7200)
    history = replay(_scenario(nodes=_NODES, jobs=[train], failures=[failure]), "gpuyard")
    for line, moment in (script.GANG_RUNS, 0), (script.GPU_FAILS, failure.since):
        narrator.say(line)
        narrator.show(_holdings(history, moment))


def _tell_of_the_spike(narrator: Narrator, scenario: Scenario, *lines: str) -> None:
    history = replay(scenario, "gpuyard")
    for line, moment in zip(lines, (290, 400, 890), strict=True):
        narrator.say(line)
        narrator.show(_holdings(history, moment))


def _answer() -> ServiceTrace:
    quiet, spike = script.QUIET_RATE, script.SPIKE_RATE
    times = np.array([0, 300, 301, 600, 601, 900], float)
    rates = np.array([quiet, quiet, spike, spike, quiet, quiet], float)
    slo = Slo({Measure.LATENCY: script.LATENCY})
    return ServiceTrace(
        scaler=Scaler(namespace="nlp", name="answer", slo=slo, max_replicas=8, scale_down_delay=60),
        traffic=Rates(times, rates, 1, 1),
        profile=shipped()[script.PROFILE],
        requirements=requirements_of(2 * CARD),
    )


def _holdings(history: History, now: float) -> list[Holding]:
    runs = [(record.job.name, record.runs) for record in history.records]
    runs += [(record.service.scaler.name, record.runs) for record in history.services]
    return [
        Holding(node, name.partition("-")[0], len(devices))
        for name, own in runs
        for run in own
        if run.start <= now and (run.end is None or now < run.end)
        for node, devices in run.assignments
    ]
