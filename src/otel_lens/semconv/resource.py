"""The resource attributes, which identify a workload. Each workload is one resource."""

from otel_lens.semconv.catalog import attribute

SERVICE_NAME = attribute(
    "service.name",
    "string",
    "The application's own service name, else the container's, job's, VM's or unit's, else the executable's.",
)
SERVICE_INSTANCE_ID = attribute(
    "service.instance.id", "string", "A UUID that is the same for this workload whenever the agent runs."
)
HOST_NAME = attribute("host.name", "string", "The host's name.")
CGROUP = attribute("process.linux.cgroup", "string", "The workload's cgroup path.")
CONTAINER_ID = attribute(
    "container.id", "string", "The innermost container. `uid-N:ID` if a user made its cgroup."
)
POD_UID = attribute("k8s.pod.uid", "string", "The Kubernetes pod.")
SLURM_JOB_ID = attribute("lens.slurm.job.id", "string", "The Slurm job.")
SYSTEMD_UNIT = attribute(
    "lens.systemd.unit",
    "string",
    "The systemd service, where nothing else names it. `uid-N:NAME` for a user's own.",
)
VM_NAME = attribute("lens.vm.name", "string", "The virtual machine. `uid-N:NAME` if a user chose the name.")
SLURM_SLUID = attribute(
    "lens.slurm.job.sluid", "string", "The Slurm job's opaque id, where its cgroup has that and no number."
)
SLURM_STEP_ID = attribute(
    "lens.slurm.step.id", "string", "The job's step: a number, `batch`, `extern` or `interactive`; or `100+`."
)
USER_ID = attribute("user.id", "string", "The uid of a Slurm job's owner.")
USER_NAME = attribute("user.name", "string", "That user's login name, once the name service has given it.")
