"""Finding etcd and the Kubernetes programs, or installing them once."""

import fcntl
import logging
import os
import shutil
import subprocess
from pathlib import Path

from gpuyard.errors import GpuyardError

log = logging.getLogger(__name__)

Programs = dict[str, Path]

_KUBERNETES = "1.34"
_PACKAGES = f"kubernetes-server={_KUBERNETES}", f"kubernetes-client={_KUBERNETES}", "etcd"
_NEEDED = "etcd", "kube-apiserver", "kube-controller-manager", "kubectl"
_CLIENTS = "micromamba", "mamba", "conda"


class ProgramsMissing(GpuyardError):
    pass


def find_programs(*more: str) -> Programs:
    names = (*_NEEDED, *more)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuyard"
    prefix = cache / f"kubernetes-{_KUBERNETES}"
    if found := _all_in(os.environ.get("PATH", ""), names) or _installed(prefix, names):
        return found
    if not (client := _conda_client()):
        raise ProgramsMissing(
            f"The sandbox needs {', '.join(names)}. They are not on PATH, and there is no "
            "micromamba, mamba or conda to install them with."
        )
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = _installed(prefix, names) or _install(client, prefix, names)
    except OSError as error:
        raise ProgramsMissing(f"Cannot install the sandbox into {prefix}: {error}") from None
    return found


def _conda_client() -> str | None:
    # Once set up in a shell they are functions, and only these variables lead to the programs.
    candidates = (*_CLIENTS, os.environ.get("MAMBA_EXE", ""), os.environ.get("CONDA_EXE", ""))
    return next(filter(None, map(shutil.which, filter(None, candidates))), None)


def _all_in(path: str, names: tuple[str, ...]) -> Programs | None:
    found = {name: Path(at).absolute() for name in names if (at := shutil.which(name, path=path))}
    return found if len(found) == len(names) else None


def _installed(prefix: Path, names: tuple[str, ...]) -> Programs | None:
    return _all_in(str(prefix / "bin"), names) if (prefix / "complete").exists() else None


def _install(client: str, prefix: Path, names: tuple[str, ...]) -> Programs:
    log.warning("Installing etcd and Kubernetes into %s. This happens once.", prefix)
    shutil.rmtree(prefix, ignore_errors=True)  # What an interrupted install left.
    channel = "--override-channels", "--channel", "conda-forge"
    done = subprocess.run(
        [client, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *_PACKAGES],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode or not (found := _all_in(str(prefix / "bin"), names)):
        said = "\n".join((done.stdout + done.stderr).strip().splitlines()[-8:])
        raise ProgramsMissing(f"{Path(client).name} could not install the sandbox:\n{said}")
    (prefix / "complete").touch()
    return found
