"""A recording that is fed by hand, and read back as a scenario."""

from msgspec.structs import replace

from gpuyard.model.pods import Assignment, Phase, Pod
from gpuyard.recording.cluster_history import ClusterHistory
from gpuyard.recording.folder import Folder, entries_of
from gpuyard.recording.job_history import JobHistory
from gpuyard.replay.inputs.scenario import load_scenario
from gpuyard.replay.model.trace import machine, requirements_of

ORIGIN = 1_700_000_000


class FakeRecorder:
    """Feeds pods and nodes to a recording. Times are seconds since it began."""

    def __init__(self, path):
        self.job_history, self.cluster = JobHistory(ORIGIN), ClusterHistory()
        self.node_history, self.folder, self._pods = self.cluster.nodes, Folder(path), {}
        self.node(0, machine("n", 8, cpu=64_000, memory=2**40))

    def node(self, at, node, daemons=()):
        self.node_history.note(node, daemons, ORIGIN + at)

    def create(self, at, uid, **fields):
        usual = {"name": uid, "namespace": "ns", "requirements": requirements_of(1000)}
        self._note(at, Pod(uid=uid, created=ORIGIN + at, **usual | fields))

    def bind(self, at, *uids):
        for uid in uids:
            self._note(
                at, replace(self._pods[uid], assignment=Assignment("n"), started=ORIGIN + at)
            )

    def run(self, at, uid, **fields):
        self.create(at, uid, **fields)
        self.bind(at, uid)

    def end(self, at, *uids, phase=Phase.SUCCEEDED, is_evicted=False):
        for uid in uids:
            self._note(at, replace(self._pods[uid], phase=phase, ended=ORIGIN + at), is_evicted)

    def evict(self, at, *uids):
        self.end(at, *uids, phase=Phase.FAILED, is_evicted=True)

    def change(self, at, uid, is_held=False, **fields):
        self._note(at, replace(self._pods[uid], **fields), is_held=is_held)

    def delete(self, at, uid):
        self.job_history.remove(uid, ORIGIN + at)

    def read(self, until=1000):
        jobs = self.job_history
        keys = jobs.label_keys | self.cluster.label_keys
        entries = list(entries_of(jobs.open.values(), ORIGIN, keys))
        self.folder.save(self.cluster, entries, jobs.namespaces, ORIGIN, ORIGIN + until)
        return load_scenario(self.folder.path, None, None)

    def runs(self):
        actual = self.read().actual
        return {job: [(it.start, it.end, it.outcome) for it in actual[job]] for job in actual}

    def _note(self, at, pod, is_evicted=False, **more):
        self._pods[pod.uid] = pod
        self.job_history.note(pod, ORIGIN + at, is_evicted, **more)
