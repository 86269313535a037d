"""The faults. Some lie in wait for one kind of call, and the others strike at a random moment."""

import asyncio
import math
from collections import Counter

from gpuyard.kube.client.rest import ApiError, Unreachable
from tests.simulation.network import Network
from tests.simulation.writes import PURPOSES, purpose_of

AT_A_CALL = {
    "409": 5,
    "429": 4,
    "500": 6,
    "504 after writing": 5,
    "lost request": 4,
    "lost reply": 10,
    "late write": 5,
    "slow call": 4,
    "kill before a write": 3,
    "kill after a write": 5,
    "freeze at a write": 1,
    "stop at a write": 1.5,
}
AT_A_MOMENT = {
    "broken watches": 4,
    "410": 4,
    "lagging watches": 7,
    "handover to a lagging standby": 2,
    "partition": 1,
    "server restart": 1,
    "long plan": 1.5,
    "kill": 0.5,
    "database outage": 2,
    "activator restart": 1,
}
"""How often each fault is chosen, against the others."""

_BETWEEN_FAULTS = 1.2
_WATCHED = "pods", "resourceclaims", "nodes", "jobs", "endpointslices", "gpuledgers", "gpupools"
_RARE = "suspend", "resume", "untrack", "release", "resize group", "close day"
"""A storm may have only one such write, so faults wait for half of these from its start."""
_REFUSALS = {"409": "Conflict", "429": "TooManyRequests", "500": "InternalError"}


class Saboteur(Network):
    """The controllers' network. A fault counts only once it has struck."""

    def __init__(self, server, chance, trace, truth):
        super().__init__(server, chance)
        self._trace, self._truth = trace, truth
        self.replicas = self.service = None
        self.lands_within = 0.1, 4.0
        """The seconds that a late or slow call takes. The election allows a write 5 s to land."""
        self.repeats = 0, 0, 1, 4
        """How many more calls of its purpose a refusal may strike."""
        self.forbidden = None
        """A part of a path. Every call that has it is refused."""
        self.struck, self.struck_at = Counter(), Counter()
        self._left, self._armed, self._runs = 0, {}, {}
        self._cut_off_until, self._down_until = {}, 0.0

    def arm(self, purpose, fault, to_pass=0):
        """Have one fault strike a call of this purpose, once so many others have passed."""
        self._left, self._armed[purpose] = 1, (fault, to_pass)

    async def strike(self, faults, aim=None):
        """Return once so many more faults have struck. Some of them last a while longer.

        With `aim`, a purpose and a fault, they are all of that one kind.
        """
        if aim is None:
            return await self._strike_at_random(faults)
        for _ in range(faults):
            self.arm(*aim, to_pass=self.chance.randrange(3))
            while self._left:  # noqa: ASYNC110
                await asyncio.sleep(_BETWEEN_FAULTS)
        return None

    async def _strike_at_random(self, faults):
        self._left, menu = faults, AT_A_CALL | AT_A_MOMENT
        for purpose in self.chance.sample(_RARE, len(_RARE) // 2):
            (fault,) = self.chance.choices(list(AT_A_CALL), list(AT_A_CALL.values()))
            self._armed[purpose] = fault, 0
        while self._left:
            (fault,) = self.chance.choices(list(menu), list(menu.values()))
            if fault in AT_A_CALL:
                # It lets a few calls pass, so that it can fall between any two of a series.
                armed = fault, self.chance.choice([0, 0, 1, 2])
                self._armed.setdefault(self.chance.choice(PURPOSES), armed)
            elif self.replicas.running:
                self._strike_now(fault, self.chance.choice(self.replicas.running))
            await asyncio.sleep(self.chance.expovariate(1 / _BETWEEN_FAULTS))

    def send(self, call):
        self._truth.note_sent(call, self.replicas.holder)
        super().send(call)

    def carry_out(self, call):
        outcome = super().carry_out(call)
        if call.method != "GET":
            refusal = outcome if isinstance(outcome, ApiError) else ""
            self._trace.note(
                call.link.name, call.method, call.path, call.params, call.body, refusal
            )
            self._truth.note_written(call, is_refused=bool(refusal))
        return outcome

    def arrive(self, call):
        if call.link.ended is not None and self.chance.random() < 0.5:
            return  # It had not left the process yet.
        if self.loop.time() < self._cut_off_until.get(call.link.name, 0):
            return
        if self.loop.time() < self._down_until:
            call.end(Unreachable("connection refused"))
        elif self.forbidden and self.forbidden in call.path:
            call.end(ApiError(403, "Forbidden", "refused by the test"))
        elif fault := self._fault_for(call):
            self._strike_at(call, fault)
        else:
            super().arrive(call)

    def _fault_for(self, call):
        purpose = purpose_of(call)
        if self._runs.get(purpose):
            return self._runs[purpose].pop()
        if not self._left or purpose not in self._armed or call.link.ended is not None:
            return None
        fault, to_pass = self._armed.pop(purpose)
        if purpose == "read" and ("writ" in fault or fault == "409"):
            return None
        if to_pass:
            self._armed[purpose] = fault, to_pass - 1
            return None
        if fault in (*_REFUSALS, "lost request"):  # These come in runs, which count as one.
            self._runs[purpose] = [fault] * self.chance.choice(self.repeats)
        self._count(fault, call.link.name, call.method, call.path)
        self.struck_at[purpose] += 1
        return fault

    def _count(self, fault, *details):
        self._left -= 1
        self.struck[fault] += 1
        self._trace.note("FAULT", fault, *details)
        if not self._left:
            self._armed.clear()
            self.loop.call_later(10, self._runs.clear)

    def _strike_at(self, call, fault):
        process, lost = call.link, Unreachable("the connection was reset")
        if fault in _REFUSALS:
            retry_after = 1.0 if fault == "429" else None
            self._trace.note(process.name, call.method, call.path, "is refused with", fault)
            call.end(ApiError(int(fault), _REFUSALS[fault], "refused by the test", retry_after))
        elif fault in ("lost reply", "504 after writing"):
            self.carry_out(call)
            call.end(lost if fault == "lost reply" else ApiError(504, "Timeout", "etcd timed out"))
        elif fault in ("late write", "slow call"):
            self.loop.call_later(self.chance.uniform(*self.lands_within), self._land, call)
            if fault == "late write":
                call.end(lost)
        elif fault == "lost request":
            call.end(lost)
        elif fault.startswith("kill"):
            if fault == "kill after a write":
                self.carry_out(call)
            self._kill(process)
        else:
            super().arrive(call)
            process.stop.set() if fault == "stop at a write" else process.freeze(self._a_while(25))

    def _land(self, call):
        """The server abandons a call once its caller's machine has closed the connection."""
        if not call.link.has_closed_its_sockets:
            super().arrive(call)

    def _strike_now(self, fault, process):
        now, replicas, leader = self.loop.time(), self.replicas, self.replicas.leader
        if fault == "handover to a lagging standby" and leader in (None, process):
            process = next((it for it in replicas.running if it is not leader), None)
            if not (process and leader):
                return
        self._count(fault, process.name)
        if fault in ("410", "server restart"):
            self.server.compact()
        if fault in ("410", "server restart", "broken watches"):
            for each in replicas.running if fault == "server restart" else [process]:
                each.break_watches()
        if fault == "server restart":
            self._down_until = now + self._a_while(12)
        elif fault == "lagging watches":
            process.lag(self._some_kinds(), self._a_while(30), self._a_delay())
        elif fault == "handover to a lagging standby":
            process.lag(self._some_kinds(), 40, self._a_delay())
            ending = self.chance.choice([leader.stop.set, lambda: leader.kill(with_machine=True)])
            self.loop.call_later(self._a_while(10), ending)
        elif fault == "partition":
            self._cut_off_until[process.name] = now + (seconds := self._a_while(25))
            process.lag(self.server.kinds, seconds)
        elif fault == "long plan":
            (leader or process).freeze(self._a_while(5), only_main_thread=True)
        elif fault == "kill":
            self._kill(process)
        elif fault == "database outage":
            replicas.history.down_until = now + self._a_while(40)
            replicas.history.commits_while_down = self.chance.random() < 0.5
        elif fault == "activator restart":
            self.service.restart_activator(self._a_while(8))

    def _kill(self, process):
        process.kill(with_machine=self.chance.random() < 0.3)

    def _a_while(self, longest):
        return self.chance.uniform(0.5, longest)

    def _a_delay(self):
        """A watch either stands still, or runs a few seconds behind."""
        return self.chance.choice([math.inf, self._a_while(10)])

    def _some_kinds(self):
        return self.chance.choice([self.server.kinds, ["pods"], self.chance.sample(_WATCHED, 2)])
