"""Finds the container, pod, job, VM or unit in a cgroup's path. It never guesses at an unknown form."""

import re
from dataclasses import dataclass, replace

from otel_lens.model.text import decode
from otel_lens.workload.makers import signed

_ID = r"[0-9a-f]{64}"
_UID = r"[0-9a-f]{32}|[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
# libvirt puts the domain's number before its name, and before that a user or an embedded driver's hash.
_DOMAIN = r"(?:\d+-|embed-[0-9a-f]{8}-\d+-|\w+-\d+-)?(?P<value>[^/]+)"


def _patterns(*patterns: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(pattern, re.ASCII) for pattern in patterns)


# Each pattern matches the whole of "parent/group". Monitors' groups (conmon, lxc.monitor) match none.
_CONTAINER = _patterns(
    # The cgroupfs driver, under any parent. Directly under Podman's, an id is a pod's.
    rf"(?!libpod_parent/).*/(?P<value>{_ID})",
    rf".*/(?:docker|(?:cri-)?containerd|crio|libpod(?:-payload)?|nerdctl)-(?P<value>{_ID})(?:\.scope)?",
    # A systemd-style "slice:runtime:id" that the cgroupfs driver took literally.
    rf".*/[^:]*:(?![^:]*conmon)[^:]+:(?P<value>{_ID})",
    rf".*/kata_(?P<value>{_ID})",
    # ECS on Fargate: the task's id and a number.
    r"(?P<task>[0-9a-f]{32})/(?P<value>(?P=task)-\d+)",
    r"(?:lxc/|lxc\.payload/|.*/lxc\.payload\.)(?P<value>.+)",
    rf".*/machine-lxc-{_DOMAIN}\.scope",
    r".*/(?:lxc-\d+-|_)?(?P<value>.+)\.libvirt-lxc",
    r"systemd-nspawn@(?P<value>.+)\.service/payload",
    r"machine-(?P<value>.+)\.scope/payload",
)
_POD = _patterns(
    rf".*/pod(?P<value>{_UID})",
    rf".*/(?:.*-)?kubepods(?:-burstable|-besteffort)?-pod(?P<value>{_UID})\.slice(?::.*)?",
)
# Only cgroup v1 has the uid. From Slurm 26.05 a job's group is by default an opaque id, with no job number.
_SLURM_JOB = re.compile(
    r"(?:uid_(?P<uid>\d{1,10})|[^/]*slurm[^/]*)/job_(?P<number>\d{1,10})"
    r"|[^/]*slurmstepd[^/]*/(?P<sluid>s[0-9A-Z]{13})",
    re.ASCII,
)
# The components of a heterogeneous step have "+N".
_SLURM_STEP = re.compile(r"step_(?:(?P<number>\d{1,10})(?:\+\d{1,3})?|batch|extern|interactive)", re.ASCII)
#: Each step is an OpenTelemetry resource, and a job may run thousands. Steps from this number on share one.
MOST_STEPS = 100
_VM = _patterns(
    rf".*/machine-(?:qemu|ch)-{_DOMAIN}\.scope",
    rf".*/(?:qemu|ch)-{_DOMAIN}\.libvirt-(?:qemu|ch)",
    r".*/_?(?P<value>.+)\.libvirt-qemu",
    # Proxmox VE.
    r"qemu\.slice/(?P<value>\d+)\.scope",
)
# systemd puts "_" before a name that a controller's file might have. user@N.service only holds other units.
_SERVICE = re.compile(r"_?(?!user@\d+\.service)([\w:.@\\-]+\.service)", re.ASCII)


@dataclass(frozen=True, slots=True)
class CgroupNames:
    """What a cgroup's path says about the processes in it."""

    #: The path of the workload's own group, without any child group. The whole path if it names none.
    path: str
    #: What to call the innermost container, job, VM or unit. None if the path names no workload.
    name: str | None = None
    container_id: str | None = None
    pod_uid: str | None = None
    slurm_job: str | None = None
    slurm_sluid: str | None = None
    slurm_step: str | None = None
    slurm_uid: int | None = None
    #: The job's own group.
    slurm_path: str | None = None
    systemd_unit: str | None = None
    vm_name: str | None = None
    #: The uid that chose `name`.
    maker: int = 0


def parse(path: str, makers: tuple[int | None, ...] = ()) -> CgroupNames:
    """Returns the names in a cgroup's path.

    Where containers, pods or VMs are nested, the innermost of each kind wins. Of Slurm jobs the outermost
    wins, because a job may be free to make groups inside its own. A systemd unit is named only if nothing
    else is.

    `makers` is as in `CgroupPath`; without it, root made every group. The id of a container, VM or unit
    that a user made bears that user's uid. Only root's groups can be pods or jobs, and a group whose maker
    is not known is nothing.
    """
    found = CgroupNames(path)
    service: CgroupNames | None = None
    groups = path.split("/")
    parent = ""
    for depth, group in enumerate(groups, 1):
        pair = f"{parent}/{_unescaped(group)}"
        parent = pair.partition("/")[2]
        here = "/".join(groups[:depth])
        maker = makers[depth - 2] if 1 < depth < len(makers) + 2 else 0  # the first of `groups` is empty
        if maker is None:
            continue
        if not maker and (uid := _match(_POD, pair)):
            found = replace(found, pod_uid=uid.replace("_", "-"))
        if container := _match(_CONTAINER, pair):
            short = container[:12] if re.fullmatch(_ID, container) else container
            found = replace(found, path=here, name=short, container_id=signed(container, maker), maker=maker)
        elif not maker and not found.slurm_path and (job := _SLURM_JOB.fullmatch(pair)):
            found = replace(
                found,
                path=here,
                name=f"slurm-job-{job['number'] or job['sluid']}",
                slurm_job=job["number"],
                slurm_sluid=job["sluid"],
                slurm_step=_step(groups[depth]) if depth < len(groups) else None,
                slurm_uid=int(job["uid"]) if job["uid"] else None,
                slurm_path=here,
                maker=0,
            )
        elif vm := _match(_VM, pair):
            found = replace(found, path=here, name=vm, vm_name=signed(vm, maker), maker=maker)
        elif unit := _SERVICE.fullmatch(group):
            service = CgroupNames(here, unit[1], systemd_unit=signed(unit[1], maker), maker=maker)
        elif group.endswith((".scope", ".slice", ".service")):
            # This group belongs to another systemd, which runs inside the service.
            service = None
    return service if service and found == CgroupNames(path) else found


def _step(group: str) -> str | None:
    """Returns the Slurm step that a group is named for, or None if it is not a step's."""
    if not (step := _SLURM_STEP.fullmatch(group)):
        return None
    return f"{MOST_STEPS}+" if int(step["number"] or 0) >= MOST_STEPS else group.removeprefix("step_")


def _match(patterns: tuple[re.Pattern[str], ...], pair: str) -> str | None:
    """Returns the `value` group of the first pattern that matches, or None."""
    return next((match["value"] for pattern in patterns if (match := pattern.fullmatch(pair))), None)


def _unescaped(group: str) -> str:
    r"""Undoes systemd's \xNN, except where that would make a slash or a NUL."""
    raw = group.encode(errors="replace")
    return decode(re.sub(rb"\\x(?!2f|00)([0-9a-f]{2})", lambda match: bytes([int(match[1], 16)]), raw))
