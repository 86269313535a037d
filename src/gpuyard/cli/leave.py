"""`gpuyard leave`"""

import asyncio
import re
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.errors import GpuyardError, InputError

if TYPE_CHECKING:
    from gpuyard.leaving.steps import Scope, Step

Failures = dict[str, GpuyardError]

_ROUNDS = 4
# Time for an owner to answer what was done. A Job's controller takes a second.
_BETWEEN_ROUNDS = 1.5


def leave(
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NS", help="Default: the cluster.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
) -> None:
    """Hand a namespace or the cluster back to the default scheduler. Running pods stay."""
    from gpuyard.kube.api import Api
    from gpuyard.kube.credentials import load_credentials
    from gpuyard.kube.objects import Object
    from gpuyard.leaving.steps import Scope

    if namespace is not None and not re.fullmatch(r"[a-z0-9][a-z0-9-]*", namespace):
        raise InputError(f"--namespace: {namespace!r} is not the name of a namespace")
    credentials = load_credentials(kubeconfig, context)

    async def go() -> None:
        async with Api(credentials, logs_outages=False) as api:
            if namespace:
                await api.get(f"/api/v1/namespaces/{namespace}", Object)
            await _leave(Scope(api, namespace), dry_run)

    asyncio.run(go())


async def _leave(scope: "Scope", is_dry: bool) -> None:
    from gpuyard.leaving.leftovers import leftovers
    from gpuyard.leaving.recreation import handovers
    from gpuyard.leaving.withdrawal import withdrawal

    undecided = await leftovers(scope)  # Before the marks that it goes by are cleared.
    steps = [step async for step in withdrawal(scope)]
    if is_dry:
        steps += await handovers(scope)
        _say(*(f"Would: {step.words}." for step in steps))
        failures = {}
    else:
        failures = await _take(steps) | await _hand_over_pods(scope)
    if undecided:
        _say("For you to decide:", *(f"  {line}" for line in undecided))
    elif not failures:
        _say("Nothing is left for you to decide.")
    if failures:
        _say("Not done:", *(f"  {words}: {why}" for words, why in failures.items()))
        raise GpuyardError("not all of it is done. It is safe to run this again")


async def _hand_over_pods(scope: "Scope") -> Failures:
    """In rounds, since a service that has just been woken has yet to make its pods."""
    from gpuyard.leaving.recreation import PodLost, handovers

    failures: Failures = {}
    for rounds_left in reversed(range(_ROUNDS + 1)):
        await asyncio.sleep(_BETWEEN_ROUNDS)
        if not ((steps := await handovers(scope)) and rounds_left):
            break
        for step in steps:  # A pod that was lost may have been made again by its owner.
            failures.pop(step.words, None)
        failures |= await _take(steps)
    remade = GpuyardError("its owner makes it again, from a template that names gpuyard")
    lost = {words: why for words, why in failures.items() if isinstance(why, PodLost)}
    return lost | {step.words: failures.get(step.words, remade) for step in steps}


async def _take(steps: list["Step"]) -> Failures:
    """Returns why each failed that did."""
    failures = {}
    for step in steps:
        try:
            await _to_its_end(step)
            _say(f"{step.words}.")
        except GpuyardError as error:
            failures[step.words] = error
    return failures


async def _to_its_end(step: "Step") -> None:
    """Ctrl-C between a pod's deletion and its copy would lose it."""
    taking = asyncio.ensure_future(step.take())
    try:
        await asyncio.shield(taking)
    except asyncio.CancelledError:
        try:
            await taking
        except GpuyardError as error:
            _say(f"Not done: {step.words}: {error}")
        raise


def _say(*lines: str) -> None:
    from gpuyard.cli.console import output, printable

    for line in lines:
        output.print(printable(line))
