"""The `gpuyard` command: one thin module for each subcommand.

Each imports what it needs when it runs, so that `--help` does not wait for NumPy.
"""

import io
import logging
import os
import sys
from pathlib import Path

import typer

from gpuyard.cli.activator import activator
from gpuyard.cli.control import cancel, hold, release, top
from gpuyard.cli.crds import crds
from gpuyard.cli.demo import demo
from gpuyard.cli.diagnose import doctor, why
from gpuyard.cli.importing import import_
from gpuyard.cli.jobs import jobs
from gpuyard.cli.leave import leave
from gpuyard.cli.pause import pause, resume
from gpuyard.cli.policy import policy
from gpuyard.cli.record import record
from gpuyard.cli.replay import replay
from gpuyard.cli.roles import roles
from gpuyard.cli.run import run
from gpuyard.cli.sandbox import sandbox
from gpuyard.cli.status import status
from gpuyard.cli.submit import submit
from gpuyard.cli.usage import usage
from gpuyard.errors import GpuyardError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    demo,
    sandbox,
    run,
    activator,
    crds,
    policy,
    roles,
    status,
    jobs,
    submit,
    hold,
    release,
    top,
    cancel,
    usage,
    why,
    doctor,
    pause,
    resume,
    leave,
    record,
    replay,
):
    app.command()(command)
app.command("import")(import_)


@app.callback()
def gpuyard() -> None:
    """A GPU workload manager for Kubernetes."""
    logging.basicConfig(format="gpuyard: %(message)s")


def main() -> None:
    # The engine's matrices are small, and idle BLAS threads spin on cores that others need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the locale.
    try:
        app(prog_name="kubectl gpuyard" if "kubectl-" in Path(sys.argv[0]).name else "gpuyard")
    except GpuyardError as error:
        print(f"gpuyard: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except ModuleNotFoundError as error:
        if error.name != "numba":
            raise
        sys.exit(
            "gpuyard: simulating a model server needs Numba, which the image leaves out. "
            "Run it where gpuyard is installed with pip."
        )
