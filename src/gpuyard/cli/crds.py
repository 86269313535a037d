"""`gpuyard crds`"""

from importlib.resources import files


def crds() -> None:
    """Print the custom resource definitions, for `kubectl apply -f -`."""
    print(files("gpuyard.kube").joinpath("crds.yaml").read_text("utf-8"), end="")
