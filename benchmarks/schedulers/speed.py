"""The one exception when a scheduler's timers are sped up."""

_TIME_TO_ANSWER = 2.0


def patience_at(speed: float, seconds: float) -> float:
    """Return a wait for the control plane or a kubelet, which do not answer any sooner at speed."""
    return max(seconds / speed, min(seconds, _TIME_TO_ANSWER))
