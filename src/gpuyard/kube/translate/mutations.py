"""What the webhook changes in a manifest. Every change is idempotent."""

from collections.abc import Sequence

from gpuyard.documents import Manifest
from gpuyard.kube.api import foreign_keys
from gpuyard.kube.api.keys import PREFIX, SHARE_KEYS, Keys, Source
from gpuyard.kube.api.objects import PodObject
from gpuyard.kube.api.scope import SCHEDULER_NAME, Scope, belongs_with_us, is_daemon
from gpuyard.kube.translate import cards
from gpuyard.kube.translate.integrations.gpu_shares import share_of, sharing_container
from gpuyard.model.resources import GPU, NVIDIA
from gpuyard.model.selectors import HOSTNAME

_KUEUE_GATES = f"{foreign_keys.KUEUE}admission", f"{foreign_keys.KUEUE}topology"
_NO_GPU = {"key": f"{NVIDIA}gpu.present", "operator": "NotIn", "values": ["true"]}
_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}
_WIRING = {"valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": cards.UUID_FIELD}}}
_WIRED = {"name": cards.VISIBLE_DEVICES, **_WIRING}
IGNORE_DISRUPTION = {
    "action": "Ignore",
    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
}
_MOST_FAILURE_RULES = 20


def admit_pod(
    manifest: Manifest,
    pod: PodObject,
    owners: Sequence[Source],
    scope: Scope,
    is_limited: bool = False,
    runtime_class: str | None = None,
) -> None:
    """Route and wire a new pod, in `manifest`. `pod` is the manifest as it came.

    `is_limited` says that its queue limits what it asks for. `runtime_class` is that of NVIDIA's
    runtime, if the cluster has one.
    """
    assert scope.webhook is not None
    spec, options = manifest["spec"], scope.webhook
    if options.stands_in_for_kueue and pod.spec.scheduling_gates:
        spec["schedulingGates"] = [
            it for it in spec["schedulingGates"] if it["name"] not in _KUEUE_GATES
        ]
    if is_daemon(pod) and not is_limited:  # Anybody can name a DaemonSet as a pod's owner.
        _set_visible_devices(spec, pod, None)
        return
    sharer = None if pod.spec.node_name else _sharing_container(manifest, pod, owners)
    wants_gpus = sharer is not None or foreign_keys.is_gpu_pod(pod)
    # The default scheduler would ignore the topology that Kueue enforced.
    has_topology = foreign_keys.KUEUE_REQUIRED_TOPOLOGY in pod.metadata.annotations
    needs_us = wants_gpus or is_limited or (options.stands_in_for_kueue and has_topology)
    is_ours = not pod.spec.node_name and (needs_us or belongs_with_us(pod))
    _set_visible_devices(spec, pod, sharer)
    if sharer is not None and runtime_class and not pod.spec.runtime_class_name:
        spec["runtimeClassName"] = runtime_class
    if is_ours and not scope.covers(pod):
        _annotate(
            manifest, foreign_keys.ROUTED_FROM, pod.spec.scheduler_name or "default-scheduler"
        )
        spec["schedulerName"] = SCHEDULER_NAME
    if (wants_gpus or is_ours) and options.tolerates_gpu_taint and not _tolerates_gpu_taint(pod):
        spec["tolerations"] = [*spec.get("tolerations", ()), _TOLERATION]
    if options.keeps_gpu_nodes_clear and not (wants_gpus or is_ours or pod.spec.node_name):
        _keep_off_gpu_nodes(spec, pod)


def admit_owner(manifest: Manifest, scope: Scope) -> None:
    """Resume an owner that Kueue would have resumed. Our queues make its pods wait instead."""
    assert scope.webhook is not None
    labels, spec = manifest["metadata"].get("labels") or {}, manifest["spec"]
    if scope.webhook.stands_in_for_kueue and foreign_keys.KUEUE_QUEUE in labels:
        for fields in spec, spec.get("runPolicy") or {}:
            if fields.get("suspend"):
                fields["suspend"] = False


def ignore_disruptions(job: Manifest, template: PodObject) -> None:
    """Add a failure rule by which an eviction costs the Job none of its retries.

    The rule goes first, or else one about exit codes would match the evicted pod.
    """
    spec = job["spec"]
    rules = _failure_rules(spec)
    own = next(filter(_names_evictions, rules), None)
    is_settled = own is not None and (own is rules[0] or own["action"] != "Ignore")
    is_allowed = template.spec.restart_policy == "Never" and len(rules) < _MOST_FAILURE_RULES
    if is_allowed and not is_settled:
        spec["podFailurePolicy"] = {"rules": [IGNORE_DISRUPTION, *rules]}
        spec["podReplacementPolicy"] = "Failed"  # Kubernetes allows no other beside a policy.


def _names_evictions(rule: Manifest) -> bool:
    return any(it["type"] == "DisruptionTarget" for it in rule.get("onPodConditions") or ())


def keep_earlier_changes(manifest: Manifest, before: Manifest) -> None:
    """Keep our changes when a manifest is applied again, since those fields are immutable."""
    spec, old = manifest["spec"], before["spec"]
    if manifest["kind"] == "Pod":
        routed_from = before["metadata"].get("annotations", {}).get(foreign_keys.ROUTED_FROM)
        if spec["schedulerName"] == routed_from:
            spec["schedulerName"] = old["schedulerName"]
        is_sharer = any(_WIRED in each.get("env", ()) for each in _containers(old))
        if is_sharer and "runtimeClassName" in old:
            spec.setdefault("runtimeClassName", old["runtimeClassName"])
        for container, earlier in zip(_containers(spec), _containers(old), strict=False):
            if _other_variables(container) == _other_variables(earlier):
                container.pop("env", None)
                container |= {"env": earlier["env"]} if "env" in earlier else {}
    elif _failure_rules(old) == [IGNORE_DISRUPTION, *_failure_rules(spec)]:
        spec |= {key: old[key] for key in ("podFailurePolicy", "podReplacementPolicy")}


def _failure_rules(spec: Manifest) -> list[Manifest]:
    """Return a Job's rules without their unset fields, which Kubernetes 1.30.3 writes as null."""
    rules = (spec.get("podFailurePolicy") or {}).get("rules") or []
    return [{key: it for key, it in rule.items() if it is not None} for rule in rules]


def _other_variables(container: Manifest) -> list[Manifest]:
    return [each for each in container.get("env") or () if each["name"] != cards.VISIBLE_DEVICES]


def _sharing_container(manifest: Manifest, pod: PodObject, owners: Sequence[Source]) -> str | None:
    """Return the name of the container that gets a share of a card, if any does.

    Volcano's resources are rewritten on the way, to our key or to whole GPUs.
    """
    if wired := cards.wired_container(pod):
        return wired.name
    if share := share_of(pod):
        if share.spelling.startswith(foreign_keys.VGPU) and (share.cards == 1 or share.key is None):
            _replace_vgpus(manifest["spec"], share.container, 0 if share.key else share.cards)
            if share.key:
                _annotate(manifest, PREFIX + share.key, share.text)
        return share.container if share.key else None
    keys = Keys([Source("Pod", pod.metadata), *owners], [])
    has_gpus = any(foreign_keys.has_gpus(each.resources.limits) for each in pod.spec.containers)
    return sharing_container(pod) if any(it in keys for it in SHARE_KEYS) and not has_gpus else None


def _replace_vgpus(spec: Manifest, name: str, whole_gpus: int) -> None:
    resources = next(it for it in _containers(spec) if it["name"] == name)["resources"]
    for side in resources.keys() & {"limits", "requests"}:
        kept = {
            key: it for key, it in resources[side].items() if not key.startswith(foreign_keys.VGPU)
        }
        resources[side] = kept | ({GPU: str(whole_gpus)} if whole_gpus else {})


def _set_visible_devices(spec: Manifest, pod: PodObject, sharer: str | None) -> None:
    """Show each container only its own GPUs. A CUDA image would get all of the node's."""
    read = [*pod.spec.containers, *pod.spec.init_containers]
    for container, known in zip(_containers(spec), read, strict=True):
        is_sharer = known.name == sharer or (sharer is not None and cards.is_wired(known))
        if is_sharer or not foreign_keys.has_gpus(known.resources.limits):
            value = _WIRING if is_sharer else {"value": "void"}
            container["env"] = [
                *_other_variables(container),
                {"name": cards.VISIBLE_DEVICES, **value},
            ]
        elif "env" in container:  # Its own value would win over the device plugin's.
            container["env"] = _other_variables(container)


def _keep_off_gpu_nodes(spec: Manifest, pod: PodObject) -> None:
    """Add a node affinity against GPU nodes, unless the pod selects one itself."""
    chosen = pod.spec.affinity and pod.spec.affinity.node_affinity.required
    terms = chosen.node_selector_terms or () if chosen else ()
    keys = [*pod.spec.node_selector, *(it.key for term in terms for it in term.match_expressions)]
    names_a_node = any(term.match_fields for term in terms)
    if names_a_node or any(key.startswith((NVIDIA, HOSTNAME)) for key in keys):
        return
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    for term in required.setdefault("nodeSelectorTerms", [{}]):
        term.setdefault("matchExpressions", []).append(_NO_GPU)


def _tolerates_gpu_taint(pod: PodObject) -> bool:
    return any(
        each.key in (GPU, "") and each.operator == "Exists" and each.effect in ("", "NoSchedule")
        for each in pod.spec.tolerations
    )


def _containers(spec: Manifest) -> list[Manifest]:
    return [*spec["containers"], *(spec.get("initContainers") or ())]


def _annotate(manifest: Manifest, key: str, value: str) -> None:
    metadata = manifest.setdefault("metadata", {})
    metadata["annotations"] = (metadata.get("annotations") or {}) | {key: value}
