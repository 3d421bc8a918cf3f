"""A batch job's stay on this host."""

from dataclasses import dataclass

from otel_lens.model.owner import Workload


@dataclass(slots=True, eq=False)
class Job:
    #: The job as a whole, with no step.
    workload: Workload
    start_ns: int
    #: It began before it was watched.
    joined_late: bool
    end_ns: int | None = None
    #: Each is None until it is known.
    uid: int | None = None
    user_name: str | None = None
