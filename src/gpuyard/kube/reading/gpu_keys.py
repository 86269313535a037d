"""What a pod's keys, and its queue, make of the GPUs that it asks for. Replay reads them alike."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.kube import keys as parse
from gpuyard.kube.keys import PREFIX, Keys
from gpuyard.model import gpus, layouts, mig
from gpuyard.model.forms import profile_in
from gpuyard.model.pods import Shape
from gpuyard.model.resources import CARD, Kind, Request
from gpuyard.model.rules import GpuFloor, Rules
from gpuyard.model.selectors import Operator
from gpuyard.model.topology import Together

SHARE_KEYS = "gpu-fraction", "gpu-memory"

# A pod that selects nodes by such a label has asked for what they have.
_TELLING_LABELS = (
    (gpus.GPU_MODEL, r".*-SHARED", Kind.SHARED),
    (gpus.SHARING, r"time-slicing|mps", Kind.SHARED),
    (gpus.REPLICAS, r"[2-9]|[1-9][0-9]+", Kind.SHARED),
    (layouts.PLUGIN_CONFIG, r".*", Kind.SHARED),
    (gpus.GPU_MODEL, r".*-MIG-.*", Kind.ISOLATED),
    (gpus.MIG_STRATEGY, r"single", Kind.ISOLATED),
    (layouts.MIG_CONFIG, rf"(?!{layouts.NO_MIG}).*", Kind.ISOLATED),
)


def with_gpu_keys(shape: Shape, keys: Keys, allowed: tuple[str, ...] | None) -> Shape:
    """`allowed` has the MIG profiles to which its queue is confined."""
    request = _with_share(shape.request, keys)
    together = Together(
        required=keys.get("topology-required", parse.a_label_key),
        preferred=keys.get("topology-preferred", parse.a_label_key),
        mixes_models=bool(keys.get("mixed-gpu-models", parse.a_truth)),
    )
    floor = GpuFloor(
        cuda=keys.get("min-cuda", parse.a_version),
        compute_capability=keys.get("min-compute-capability", parse.a_version),
        memory=keys.get("min-gpu-memory", parse.an_amount_of_memory),
    )
    # An owner's keys reach its launcher too, which needs no GPU at all.
    if request.wants_gpu:
        request = _with_kinds(request, shape.rules, keys, allowed)
        _check_slice_memory(request, floor, keys)
    if request.varies and floor.memory:
        request = replace(request, least_memory=floor.memory)
    floor = floor if request.wants_gpu else GpuFloor()
    return Shape(request, replace(shape.rules, floor=floor, together=together))


def _with_share(request: Request, keys: Keys) -> Request:
    fraction = keys.get("gpu-fraction", parse.a_fraction)
    memory = keys.get("gpu-memory", parse.an_amount_of_memory)
    if fraction and memory:
        keys.fault("gpu-memory", f"state either it or {PREFIX}gpu-fraction")
    elif (fraction or memory) and request.wants_gpu:
        problem = "a share of a card goes in place of a GPU resource, so remove one of the two"
        keys.fault("gpu-fraction" if fraction else "gpu-memory", problem)
    elif fraction:
        return replace(request, fraction=max(1, int(fraction * CARD)))
    elif memory:
        return replace(request, gpu_memory=memory)
    return request


def _with_kinds(
    request: Request, rules: Rules, keys: Keys, allowed: tuple[str, ...] | None
) -> Request:
    stated = keys.get("mig-profile", parse.some_profiles)
    profiles = tuple(it for it in stated or allowed or () if allowed is None or it in allowed)
    kinds = keys.get("gpu-kind", parse.some_kinds)
    named = {profile_in(resource) for resource, _ in request.slices}
    if allowed is not None:
        is_outside = not profiles or request.fraction or not named <= set(profiles)
        if is_outside or (kinds and Kind.ISOLATED not in kinds and Kind.SHARED not in kinds):
            listed = ", ".join(allowed) or "that its parents do not allow"
            keys.refuse(f"Its queue is confined to the MIG profiles {listed}")
    if request.fraction:
        if stated or kinds == (Kind.ISOLATED,):
            problem = f"a fraction is never isolated, so ask for a slice with {PREFIX}gpu-memory"
            keys.fault("gpu-fraction", problem)
        return request
    if profiles:
        kinds = tuple(it for it in kinds or () if it is not Kind.WHOLE) or (Kind.ISOLATED,)
    usual = {Kind.WHOLE, *([Kind.ISOLATED] if request.gpu_memory else _kinds_selected(rules))}
    return replace(
        request, kinds=kinds or tuple(it for it in Kind if it in usual), profiles=profiles
    )


def _kinds_selected(rules: Rules) -> Iterator[Kind]:
    needs = [it for each in rules.nodes for one in each.selectors for it in one.requirements]
    for need in (it for it in needs if it.operator is Operator.IN):
        for key, pattern, kind in _TELLING_LABELS:
            if need.key == key and any(re.fullmatch(pattern, value) for value in need.values):
                yield kind


def _check_slice_memory(request: Request, floor: GpuFloor, keys: Keys) -> None:
    """No node could help a pod that names a slice which is too small."""
    for resource, _ in request.slices if floor.memory else ():
        match = mig.PROFILE.fullmatch(profile_in(resource) or "")
        if match and int(match[3]) * 2**30 < (floor.memory or 0):
            keys.fault("min-gpu-memory", f"it is more than {resource} has")
