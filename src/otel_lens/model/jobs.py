"""A batch job, as one host sees it."""

from dataclasses import dataclass

from otel_lens.model.owner import Workload


@dataclass(slots=True, eq=False)
class Job:
    """A Slurm job, from the creation of its cgroup on this host to its removal."""

    #: The job as a whole, with no step.
    workload: Workload
    start_ns: int
    #: Whether it began before the agent watched it.
    joined_late: bool
    #: None while it runs.
    end_ns: int | None = None
    #: The job's owner. Each is None until it is known.
    uid: int | None = None
    user_name: str | None = None
    #: Its start on the boot clock. It is dated again when it ends, as the clock may have been set since.
    start_boot_ns: int = 0
