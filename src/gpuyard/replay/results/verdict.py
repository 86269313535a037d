"""Who gains and who loses between two replays of the same work, in sentences."""

from collections.abc import Callable, Iterator, Mapping

from gpuyard.model.units import counted, format_duration, some
from gpuyard.replay.results.comparison import if_known
from gpuyard.replay.results.service_figures import PairFigures, ServiceFigures
from gpuyard.replay.results.summary import Figures, PolicySummary

# A mean delay that differs by less than either is called about the same.
LEAST_SHARE, LEAST_SECONDS = 0.05, 10.0
_NAMED = 3
_SAME = " in both"

_Delays = dict[str, tuple[float, float]]


def differences(before: PolicySummary, after: PolicySummary) -> list[str]:
    """Return a sentence for each way in which `after` differs from `before`, or does not."""
    told = list(_of_jobs(before, after)) if after.jobs else []
    for name, pair in after.pairs.items():
        if name in before.pairs:
            told.append(_of_service(f"{pair.prefill}+{name}", before.pairs[name], pair))
    for name, service in after.services.items():
        if name in before.services:
            told.append(_of_service(name, before.services[name], service))
    for name, pool in after.pools.items():
        if old := before.pools.get(name):
            cost = _against(if_known(pool.cost, ",.2f"), if_known(old.cost, ",.2f"))
            told.append(f"The cost of pool {name} is {cost}.")
    return told


def alone(figures: PolicySummary) -> list[str]:
    """Return the sentences for a policy that has nothing to be compared with."""
    told = []
    if figures.delay:
        mean = format_duration(figures.delay.mean)
        told.append(f"The mean delay of all jobs is {mean}.")
    delays = {name: it.delay.mean for name, it in figures.by_queue.items() if it.delay}
    if len(delays) > 1 and delays[worst := max(delays, key=delays.__getitem__)]:
        told.append(f"It is longest in queue {worst}: {format_duration(delays[worst])}.")
    for name, service in figures.services.items():
        told.append(_of_service(name, service, service).replace(_SAME, ""))
    return told


def change_of_delay(whose: str, before: Figures, after: Figures) -> Iterator[str]:
    if before.delay and after.delay:
        old, new = before.delay.mean, after.delay.mean
        way = {-1: "shorter", 0: "about the same", 1: "longer"}[_direction(old, new)]
        yield f"The mean delay of {whose} is {way}: {_durations(old, new)}."


def _of_jobs(before: PolicySummary, after: PolicySummary) -> Iterator[str]:
    yield from change_of_delay("all jobs", before, after)
    if before.finished != after.finished:
        yield f"The jobs that finish number {after.finished:,} against {before.finished:,}."
    if len(queues := _delays(before.by_queue, after.by_queue)) > 1:
        yield from _gains_and_losses(queues, "queue", str)
    if len(sizes := _delays(before.by_size, after.by_size)) > 1:
        yield from _gains_and_losses(sizes, "job size", _size_in_words)
    if before.evictions or after.evictions:
        lost = _against(f"{after.gpu_time_lost:.2%}", f"{before.gpu_time_lost:.2%}")
        count = _against(f"{after.evictions:,}", f"{before.evictions:,}")
        yield f"Evictions number {count}. The GPU time lost is {lost}."


def _delays(before: Mapping[str, Figures], after: Mapping[str, Figures]) -> _Delays:
    return {
        name: (old.mean, new.delay.mean)
        for name, new in after.items()
        if new.delay and name in before and (old := before[name].delay)
    }


def _gains_and_losses(delays: _Delays, kind: str, named: Callable[[str], str]) -> Iterator[str]:
    largest_first = sorted(delays, key=lambda name: -abs(delays[name][1] - delays[name][0]))
    groups = {
        way: [name for name in largest_first if _direction(*delays[name]) == direction]
        for way, direction in (("shorter", -1), ("longer", 1))
    }
    if not any(groups.values()):
        yield f"The delay of every {kind} is about the same."
        return
    for way, names in groups.items():
        listed = some((f"{named(it)} ({_durations(*delays[it])})" for it in names), _NAMED)
        share = f"{len(names):,} of {counted(len(delays), kind)}"
        yield f"The delay is {way} for {f'{share}: {listed}' if names else f'no {kind}'}."


def _direction(old: float, new: float) -> int:
    if abs(new - old) < max(LEAST_SECONDS, LEAST_SHARE * max(old, new)):
        return 0
    return 1 if new > old else -1


def _durations(old: float, new: float) -> str:
    return _against(format_duration(new), format_duration(old))


def _against(new: str, old: str) -> str:
    return f"{new}{_SAME}" if new == old else f"{new} against {old}"


def _size_in_words(size: str) -> str:
    words = size.replace("<", "under ").replace(">", "over ").replace("-", " to ")
    return f"{words} GPU" if size in ("1", "<1") else f"{words} GPUs"


def _of_service(
    name: str, before: ServiceFigures | PairFigures, after: ServiceFigures | PairFigures
) -> str:
    met = _against(if_known(after.attainment, ".2%"), if_known(before.attainment, ".2%"))
    hours = _against(f"{after.gpu_hours:,.1f}", f"{before.gpu_hours:,.1f}")
    return f"Service {name}: requests within the target are {met}, and GPU-hours {hours}."
