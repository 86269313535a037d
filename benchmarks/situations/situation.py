"""A situation, and the words for how one scheduler does in it."""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.schedulers.scheduler import Setup, Team
from benchmarks.situations.features import Feature, Featured, NoSuchFeature, NotRun
from benchmarks.situations.stage import Stage, Wrong, open_stage, pods, work
from gpuyard.sandbox.cluster import Sandbox
from gpuyard.sandbox.machines import SimulatedNode

VISION, SPEECH = "vision", "speech"
RIGHT = "Right"
_PERIOD, _TIME_TO_READ_THE_CLUSTER = 0.1, 60
_REFUSED = "OutOf", "UnexpectedAdmissionError"

Script = Callable[[Stage], Awaitable[None]]


class Situation(NamedTuple):
    """A cluster, and a script that raises `Wrong` unless the scheduler does the right thing."""

    title: str
    script: Script
    nodes: Sequence[SimulatedNode]
    setup: Setup
    needs: Sequence[Feature]
    """A peer that has one of these is never run without it."""
    tries: Sequence[Feature]
    """A peer that is not right is run again with each of these that it has."""
    lacking: Sequence[str]
    """The peers that have nothing for this, by their source. They are run all the same."""

    async def outcome(self, kind: type[Featured], sandbox: Sandbox, peers: Path) -> str:
        """Return the scheduler's cell of the table."""
        needed = next((each for each in self.needs if each.is_of(kind)), None)
        said: list[str] = []
        for feature in needed, *(each for each in self.tries if each.is_of(kind)):
            try:
                wrong = await self._play(kind(sandbox, peers, self.setup, feature))
            except NoSuchFeature:
                return "No such feature"
            except NotRun as reason:
                return f"Not run, because {reason}"
            if not wrong:
                return f"{RIGHT} with {feature}" if feature else RIGHT
            if not feature:
                said.append(wrong)
            elif said[-1:] == [wrong]:
                said[-1] = f"{wrong}, also with {feature}"
            else:
                said.append(f"with {feature}, {wrong}")
        return (
            f"{'No such feature' if kind.name in self.lacking else '**Wrong**'}: {'; '.join(said)}"
        )

    async def _play(self, scheduler: Featured) -> str | None:
        """Return what was wrong, if anything."""
        async with open_stage(scheduler, self.nodes) as stage:
            try:
                first = work("first", VISION, pods(1))
                await stage.submit(first)
                if not await stage.happens(lambda: stage.all_run(first), _TIME_TO_READ_THE_CLUSTER):
                    raise scheduler.processes[0].failure("starts no pod")
                await stage.finish(*stage.running(first))
                await self.script(stage)
            except Wrong as wrong:
                return str(wrong)
            except NoSuchFeature as error:
                lacked = error
            else:
                refused = [
                    it for it in stage.seen.values() if it.status.reason.startswith(_REFUSED)
                ]
                return "the kubelet refuses a pod that does not fit" if refused else None
        raise lacked  # Outside the stage, whose tasks would wrap it in a group.


def situation(
    title: str,
    nodes: Sequence[SimulatedNode],
    vision: int | None = None,
    speech: int = 0,
    speed: float = 1,
    period: float = _PERIOD,
    needs: Sequence[Feature] = (),
    tries: Sequence[Feature] = (),
    lacking: Sequence[str] = (),
) -> Callable[[Script], Situation]:
    """Make a situation of a script. The teams have these guarantees, and by default vision all."""
    gpus = sum(each.gpus for each in nodes)
    vision = gpus - speech if vision is None else vision
    teams = [Team(VISION, vision), Team(SPEECH, speech)]
    setup = Setup(teams, gpus - vision - speech, period * speed, speed)
    return lambda script: Situation(title, script, nodes, setup, needs, tries, lacking)
