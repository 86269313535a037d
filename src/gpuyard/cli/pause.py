"""`gpuyard pause` and `gpuyard resume`"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.model.brakes import Brake

What = Annotated[
    list[Brake] | None,
    typer.Argument(
        metavar="[WHAT]...", case_sensitive=False, help=f"Any of {', '.join(Brake)}. Default: all."
    ),
]


def pause(
    what: What = None, kubeconfig: options.Kubeconfig = None, context: options.Context = None
) -> None:
    """Stop evicting, scaling, buying and releasing, reshaping or quarantining. Binding goes on."""
    _set(what or list(Brake), True, kubeconfig, context)


def resume(
    what: What = None, kubeconfig: options.Kubeconfig = None, context: options.Context = None
) -> None:
    """Start again what `gpuyard pause` stopped."""
    _set(what or list(Brake), False, kubeconfig, context)


def in_words(paused: list[Brake]) -> str:
    if not paused:
        return "Nothing is paused."
    return f"Paused: {', '.join(paused)}. `gpuyard resume` starts it again."


def _set(
    brakes: list[Brake], is_paused: bool, kubeconfig: Path | None, context: str | None
) -> None:
    from gpuyard.kube.client.api import Api
    from gpuyard.kube.client.credentials import load_credentials
    from gpuyard.kube.pauses import set_paused

    credentials = load_credentials(kubeconfig, context)

    async def write() -> list[Brake]:
        async with Api(credentials, logs_outages=False) as api:
            return await set_paused(api, brakes, is_paused)

    print(in_words(asyncio.run(write())))
