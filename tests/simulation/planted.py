"""Bugs that the simulation must find. Each function patches one into the product."""

from copy import copy

from gpuyard.kube.client.rest import Unreachable
from gpuyard.kube.executors.accounting import ledgers
from gpuyard.kube.executors.scheduling.binder import Binder
from gpuyard.kube.executors.scheduling.suspender import Suspender


class _NoAnswer(Exception):
    pass


async def _nothing(*_):
    pass


def taking_a_lost_reply_for_a_refusal():
    """A bind that gets no answer is given up, and its GPUs are offered to the next pod."""
    bind = Binder._bind

    async def impatiently(binder, *arguments):
        post = binder._api.post

        async def once(*parts):
            try:
                return await post(*parts)
            except Unreachable as error:
                raise _NoAnswer from error

        own = copy(binder)
        own._api = copy(binder._api)
        own._api.post = once
        try:
            return await bind(own, *arguments)
        except _NoAnswer:
            return "there was no answer"

    Binder._bind = impatiently


def resuming_only_its_own():
    """A leader does not look for the owners that an earlier one has left suspended."""
    Suspender.resume_all = _nothing


def saving_usage_in_two_writes():
    """The charges are saved first, and the time that they reach in a second write."""
    write = ledgers.write_ledger

    async def in_two(api, name, saved):
        if name == ledgers.TODAY:
            before = await ledgers.read_ledger(api, name)
            await write(api, name, saved._replace(as_of=before.as_of))
        await write(api, name, saved)

    ledgers.write_ledger = in_two
