"""Tracks Slurm jobs: which exist, which user owns each, and when each ends.

Nothing that a job can set for itself makes a user its owner.
"""

import contextlib
import functools
import pwd
import queue
import re
import threading
from typing import NamedTuple

from otel_lens.loader import Kernel
from otel_lens.model import Workload
from otel_lens.model.bounded import BoundedDict
from otel_lens.model.jobs import Job
from otel_lens.model.text import decode
from otel_lens.semconv.resource import USER_ID, USER_NAME
from otel_lens.sensor.clock import boot_ns, boot_to_unix_ns
from otel_lens.sensor.losses import Losses
from otel_lens.workload import slurm_task
from otel_lens.workload.identity import identify, names_of

MOST_JOBS = 1024
#: How long a job is kept after its cgroup is removed. Its last events arrive later, and Slurm may remove the
#: cgroup between one step and the next.
_LINGER_NS = 2 * 10**9
#: A task's cgroup beneath its job's, in v2. The others are for slurmstepd, prologs and adopted ssh sessions,
#: whose processes do not show who owns the job.
_TASK = re.compile(r"/step_(?!extern/)[^/]+/user/task_[^/]+")


class _Place(NamedTuple):
    """Where a process is: the id of its job's cgroup, and that of its task's if it is in one."""

    job_cgroup: int
    task_cgroup: int | None = None
    #: From the job's own folder on.
    task_path: str = ""


class Roster:
    """The running and recently ended jobs. The loop thread owns it; a helper thread looks up their users."""

    def __init__(self, kernel: Kernel, losses: Losses) -> None:
        self._cgroups, self._lives = kernel.maps["cgroups"], kernel.maps["cgroup_lives"]
        self._losses = losses
        self._began_ns = boot_ns()
        #: By the path of its cgroup, each job and that cgroup's id.
        self._running: dict[str, tuple[Job, int]] = {}
        self._ended: BoundedDict[str, tuple[Job, int]] = BoundedDict(MOST_JOBS)
        self._place = functools.lru_cache(maxsize=1024)(self._find_place)
        #: By uid. A requeued job's series would otherwise lose their `user.name` until the next answer.
        self._user_names: dict[int, str] = {}
        #: The tasks' cgroups in which an owner has been looked for.
        self._searched: BoundedDict[int, None] = BoundedDict(MOST_JOBS)
        #: Each job, with the path of one of its tasks if its owner is yet to be found.
        self._questions: queue.Queue[tuple[Job, str]] = queue.Queue(MOST_JOBS)
        self._namer = threading.Thread(target=self._look_up_users, name="user names", daemon=True)

    def note(self, workload: Workload, cgroups: tuple[int, ...], pid: int, uid: int) -> None:
        """Notes a new process, and its job if that is new. `uid` is the process's real user id."""
        names = names_of(workload)
        if not (path := names.slurm_path) or not (place := self._place(cgroups, path)):
            return
        if path in self._running:
            job = self._running[path][0]
        elif path in self._ended and self._ended[path][1] == place.job_cgroup:
            return
        elif len(self._running) >= MOST_JOBS:
            self._losses.add("agent", "jobs_full")
            return
        else:
            life = self._lives.get(place.job_cgroup)
            made_ns = life.made if life else 0
            began_ns, whole = made_ns or self._began_ns, identify({"": path}, "", None)
            job = Job(whole, began_ns + boot_to_unix_ns(), joined_late=not made_ns, start_boot_ns=began_ns)
        self._running[path] = job, place.job_cgroup
        if job.uid is None:
            owner = self._find_owner(job, place, pid, uid) if names.slurm_uid is None else names.slurm_uid
            if owner is not None:
                job.uid, job.user_name = owner, self._user_names.get(owner)
                self._ask(job)

    def running(self) -> list[Job]:
        return [job for job, _ in self._running.values()]

    def take_ended(self, now_ns: int, last: bool = False) -> list[Job]:
        """Returns the jobs that ended by this Unix time, each once. With `last`, the running ones too."""
        ended = []
        for path, (job, cgroup) in list(self._running.items()):
            life, to_unix_ns = self._lives.get(cgroup), boot_to_unix_ns()
            end_ns = life.removed + to_unix_ns if life and life.removed else None
            if last or (end_ns and end_ns + _LINGER_NS <= now_ns):
                job.start_ns, job.end_ns = job.start_boot_ns + to_unix_ns, end_ns
                ended.append(job)
                self._ended[path] = self._running.pop(path)
        return ended

    def job_of(self, workload: Workload) -> Job | None:
        """Returns the running or recently ended job that a workload belongs to, if any."""
        path = names_of(workload).slurm_path or ""
        known = self._running.get(path) or self._ended.get(path)
        return known[0] if known else None

    def user_of(self, workload: Workload) -> dict[str, str]:
        """Returns the resource attributes that name the owner of a workload's job, as far as known."""
        if not (job := self.job_of(workload)) or job.uid is None:
            return {}
        return {USER_ID: str(job.uid)} | ({USER_NAME: job.user_name} if job.user_name else {})

    def _find_owner(self, job: Job, place: _Place, pid: int, uid: int) -> int | None:
        """Returns the user whom a process's task was started as, or None if that is not known yet."""
        if place.task_cgroup is None:
            return None
        life = self._lives.get(place.task_cgroup)
        if life and life.has_task:
            return int(life.task_uid)
        if not (life and life.made):  # the task began unseen, and may have changed its user since
            if place.task_cgroup not in self._searched:
                self._searched[place.task_cgroup] = None
                self._ask(job, place.task_path)
            return None
        # The task's program has yet to start. It is root until slurmstepd has made it the owner's.
        if not uid:
            return None
        return 0 if slurm_task.descends_from_root(pid, place.task_path) else uid

    def _find_place(self, cgroups: tuple[int, ...], job_path: str) -> _Place | None:
        """Finds a job's cgroup above one of a process's cgroups.

        Returns None unless root made it, since users can name their own cgroups the way Slurm does.
        """
        for identifier in cgroups:
            chain = []
            while (cgroup := self._cgroups.get(identifier)) and cgroup.parent:
                chain.append((identifier, cgroup))
                identifier = cgroup.parent
            path = "".join(f"/{decode(cgroup.name)}" for _, cgroup in reversed(chain))
            if f"{path}/".startswith(f"{job_path}/"):
                identifier, cgroup = chain[-job_path.count("/")]
                if cgroup.uid != 0:
                    continue
                if not (task := _TASK.match(path, len(job_path))):
                    return _Place(identifier)
                task_cgroup = chain[-path.count("/", 0, task.end())][0]
                return _Place(identifier, task_cgroup, path[job_path.rindex("/") : task.end()])
        return None

    def _ask(self, job: Job, task_path: str = "") -> None:
        if not self._namer.is_alive():
            self._namer.start()
        with contextlib.suppress(queue.Full):
            self._questions.put_nowait((job, task_path))

    def _look_up_users(self) -> None:
        """Finds owners and their names, in its own thread, since either may take minutes."""
        while True:
            job, task_path = self._questions.get()
            if task_path and job.uid is not None:
                continue
            if task_path and (uid := slurm_task.owner(task_path)) is not None:
                job.uid = uid
            if job.uid is not None:
                with contextlib.suppress(KeyError, OSError):
                    job.user_name = self._user_names[job.uid] = pwd.getpwuid(job.uid).pw_name
