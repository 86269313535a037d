"""The check that no finding contradicts its own evidence, or the objects that it was drawn from."""

import re

TAKEN = "GpusAllInUse", "FairShare", "GpusHeldIdle"
OF_CAPACITY = *TAKEN, "GpusScattered", "InLine", "NoRoom", "SchedulerDeclines"
"""These say that nothing is wrong with the workload itself."""
_NOT_OF_CAPACITY = re.compile(
    r"The volume claim|persistentvolumeclaim|starts with [\d,]+ pods, and has|its limit is"
    r"|the limit of queue|starts again once|is nominated to"
)
_ADMINISTRATORS_WORK = re.compile(
    r"kubectl (\w+ )?(uncordon|drain|node|gpuqueue|gpupool|resourcequota|priorityclass"
    r"|resourceslices)\b| -A\b|\b[Aa]dd (a |such a )?(GPU )?nodes?\b|\b[Rr]aise (its|that)\S* "
    r"(queue's |pool's )?(guarantee|limit)|[Mm]ove .* off|[Uu]pgrade th|Run this again with"
)


def _numbers(pattern, text):
    match = re.search(pattern.replace("#", r"([\d,]+)"), text)
    return [int(each.replace(",", "")) for each in match.groups()] if match else None


def contradictions(finding, cluster):
    """Yield a phrase for each way in which the finding cannot be true."""
    code, message, fix = finding.code, finding.message, finding.fix
    evidence = " ".join(finding.evidence)
    if code in TAKEN and not any(it.occupies_node for it in cluster.pods.values()):
        yield "it says that GPUs are taken, and no pod runs"
    if code in OF_CAPACITY and _NOT_OF_CAPACITY.search(f"{message} {evidence}"):
        yield "it blames capacity, and the scheduler gives another reason"
    if code == "GpusAllInUse" and (free := _numbers("have # free", message)):
        pods, each = _numbers("needs # pods of #", message) or (1, 0)
        needed = _numbers("needs # GPU", message) or _numbers("with # .* in all", message)
        if free[0] >= (needed[0] if needed else pods * each) > 0:
            yield "it says that too few are free, and its figures are enough"
    if (size := _numbers(r"starts with # pods?, and only #", message)) and size[1] >= size[0]:
        yield "it says that pods are missing, and counts them all"
    if (size := _numbers(r"asks for # GPUs, and the largest.* has #\.", message)) and (
        size[0] <= size[1]
    ):
        yield "it says that the pod is too big, and a node is as large"
    if (size := _numbers("gang needs #.* hold #", message)) and size[0] <= size[1]:
        yield "it says that the gang is too big, and the nodes hold it"
    if message.startswith("It fits") and re.search("Insufficient|with no GPU free", evidence):
        yield "it says that the pod fits, and quotes a lack of capacity"
    if finding.severity == "fault" and re.match(r"Wait\b(?! a few)", fix):
        yield "it is a fault, and says to wait"
    if fix.startswith("Wait for work to end") and "held by" not in message:
        yield "it says to wait for work, and names none"
    if re.search(r"at most 0\b|request to 0\b|size to 0\b", fix):
        yield "it says to ask for nothing"
    if re.search(r"\blogs?\b", fix) and re.search("never ran|never started", message + evidence):
        yield "it points to the log of a pod that never ran"
    own_part = fix.partition("administrator")[0]
    if not cluster.snapshot.may_administer and _ADMINISTRATORS_WORK.search(own_part):
        yield "it tells a tenant to do what only an administrator may"


def assert_consistent(report, cluster):
    for finding in report.findings:
        assert not (found := list(contradictions(finding, cluster))), (found, finding)
    return report
