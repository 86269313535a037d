"""The story in virtual time, for a machine that cannot run the sandbox."""

from gpuyard.demo.narrator import GPUS, NODES, Holding, Narrator
from gpuyard.model.resources import CARD
from gpuyard.model.units import format_duration
from gpuyard.replay.history import History
from gpuyard.replay.trace import Job, Scenario, machine, shape_of
from gpuyard.replay.world import replay

_NODES = [machine(f"gpu-{number + 1}", GPUS) for number in range(NODES)]


def tell(narrator: Narrator) -> None:
    _gang_scene(narrator)
    narrator.say("To replay a longer history: gpuyard replay --policy gpuyard,fifo --out report")


def _gang_scene(narrator: Narrator) -> None:
    train = Job(name="train", submit=60, duration=3600, shape=shape_of(8 * CARD), pods=4)
    sweep = Job(name="sweep", submit=120, duration=300, shape=shape_of(2 * CARD), pods=5)

    def with_notebook(duration: float | None, *others: Job) -> History:
        notebook = Job(name="notebook", submit=0, duration=duration, shape=shape_of(CARD))
        return replay(Scenario(nodes=_NODES, jobs=[notebook, *others]), "gpuyard")

    history = with_notebook(600, train, sweep)
    narrator.scene("A gang starts whole, or not at all")
    narrator.say("A notebook takes one GPU.")
    narrator.show(_holdings(history, 0))

    narrator.say(
        "Then comes train: a gang of 4 pods with 8 GPUs each. Three would fit. None starts."
    )
    narrator.quote("train", with_notebook(None, train).stories[1].why_waiting or "")

    narrator.say("It holds nothing while it waits, so a sweep can use the room.")
    narrator.show(_holdings(history, sweep.submit))

    start = history.stories[1].runs[0].start
    narrator.say(f"After {format_duration(start)} both have ended, and train starts whole.")
    narrator.show(_holdings(history, start))


def _holdings(history: History, now: float) -> list[Holding]:
    return [
        Holding(node, story.job.name, len(devices))
        for story in history.stories
        for run in story.runs
        if run.start <= now and (run.end is None or now < run.end)
        for node, devices in run.seats
    ]
