"""The `gpuyard` command: one thin module for each subcommand."""

import sys

import typer

from gpuyard.errors import GpuyardError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def gpuyard() -> None:
    """A GPU workload manager for Kubernetes."""


def main() -> None:
    try:
        app(prog_name="gpuyard")
    except GpuyardError as error:
        print(f"gpuyard: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
