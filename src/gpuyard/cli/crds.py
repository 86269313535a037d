"""`gpuyard crds`"""

from gpuyard.kube.resources.crds import definitions


def crds() -> None:
    """Print the custom resource definitions, for `kubectl apply -f -`."""
    print(definitions(), end="")
