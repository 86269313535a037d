"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Kubeconfig = Annotated[
    Path | None,
    typer.Option(help="Default: $KUBECONFIG, ~/.kube/config, or the pod's own account."),
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context to use.")]
