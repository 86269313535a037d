"""What a DaemonSet will take of a new node."""

from gpuyard.kube.objects import Fields, Object, PodObject, PodSpec
from gpuyard.kube.reading.amounts import default_requests, pod_amounts, within_limit
from gpuyard.kube.reading.constraints import rules_of
from gpuyard.model.pods import Shape
from gpuyard.model.resources import Request

DAEMON_SETS = "/apis/apps/v1/daemonsets"


class _Template(Fields):
    spec: PodSpec


class _Spec(Fields):
    template: _Template


class DaemonSetObject(Object):
    spec: _Spec

    def to_shape(self) -> Shape:
        default_requests(self.spec.template.spec)
        pod = PodObject(metadata=self.metadata, spec=self.spec.template.spec)
        return Shape(Request.of(within_limit(pod_amounts(pod, []), tuple)), rules_of(pod))
