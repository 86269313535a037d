"""Translation of KAI's and Volcano's requests for a share of a card to our keys."""

from collections import Counter
from typing import NamedTuple

from gpuyard.kube.api.foreign_keys import (
    KAI_CONTAINER_MEMORY,
    KAI_FRACTION,
    KAI_MEMORY,
    KAI_SHARING_CONTAINER,
    VGPU,
    has_gpus,
)
from gpuyard.kube.api.keys import SHARE_KEYS, Keys, Source
from gpuyard.kube.api.objects import Container, PodObject
from gpuyard.kube.translate.amounts import read_amounts
from gpuyard.kube.translate.integrations.context import Context
from gpuyard.model.reasons import Unsupported
from gpuyard.model.resources import GPU


class Share(NamedTuple):
    """A foreign request for a share: our key and its value, and how and where it was written."""

    key: str | None
    """Our key, or None for Volcano's way of asking for all of a card."""
    text: str
    spelling: str
    cards: int
    container: str


def adopt_share(pod: PodObject, keys: Keys, amounts: Counter[str], context: Context) -> None:
    """Add a foreign share to `keys`, and take Volcano's resources out of `amounts`.

    No node of ours offers those resources.
    """
    if not (share := share_of(pod)):
        return
    for resource in [each for each in amounts if each.startswith(VGPU)]:
        del amounts[resource]
    if share.key is None and context.scope.is_read_only:
        amounts[GPU] += share.cards
    elif share.key is None:
        advice = f"Ask for {GPU}, or let gpuyard's webhook do so."
        context.block(Unsupported(f"It asks for whole cards as {share.spelling}. {advice}"))
    elif share.cards != 1:
        problem = "It asks for shares of several cards, and gpuyard gives a pod a share of one."
        context.block(Unsupported(problem))
    elif not any(key in keys for key in SHARE_KEYS):
        keys.adopt(share.key, share.text, Source("Pod", pod.metadata), share.spelling)


def share_of(pod: PodObject) -> Share | None:
    """Return the pod's foreign request for a share, if it has one.

    KAI's keys have no prefix, so beside whole GPUs they are taken to mean something else.
    """
    containers = [*pod.spec.containers, *pod.spec.init_containers]
    if asking := next((it for it in containers if has_gpus(it.resources.limits)), None):
        return _of_volcano(asking)
    said = pod.metadata.annotations
    devices = said.get(f"{KAI_FRACTION}-num-devices", "1").strip()[:9]
    cards, named = int(devices) if devices.isdecimal() else 0, sharing_container(pod)
    if KAI_FRACTION in said:
        return Share("gpu-fraction", said[KAI_FRACTION], KAI_FRACTION, cards, named)
    if KAI_MEMORY in said:
        text = said[KAI_MEMORY].strip()
        amount = f"{text}Mi" if text.isdecimal() else text
        return Share("gpu-memory", amount, KAI_MEMORY, cards, named)
    asked = [match for key in said if (match := KAI_CONTAINER_MEMORY.fullmatch(key))]
    if chosen := max(asked, key=lambda match: match[2] == "request", default=None):
        cards *= len({match[1] for match in asked})
        return Share("gpu-memory", said[chosen[0]], chosen[0], cards, chosen[1])
    return None


def sharing_container(pod: PodObject) -> str:
    """Return the name of the container that gets the share: the first, unless KAI's key says."""
    named = pod.metadata.annotations.get(KAI_SHARING_CONTAINER)
    return named or pod.spec.containers[0].name


def _of_volcano(container: Container) -> Share | None:
    limits = {name: it for name, it in container.resources.limits.items() if name.startswith(VGPU)}
    if not (asked := read_amounts(limits, [])):
        return None
    cards, memory = asked.get(f"{VGPU}number", 1), f"{VGPU}memory"
    percent = f"{memory}-percentage"
    if asked.get(memory):
        return Share("gpu-memory", f"{asked[memory]}Mi", memory, cards, container.name)
    if 0 < asked.get(percent, 0) < 100:
        return Share("gpu-fraction", f"0.{asked[percent]:02}", percent, cards, container.name)
    return Share(None, "", f"{VGPU}number", cards, container.name)
