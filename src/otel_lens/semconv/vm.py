"""Names of the `vm` probe."""

from otel_lens.semconv.catalog import Metric, metric, verdict_kind

UP = metric(Metric("lens.vm.up", "gauge", "1", "1 while the VM's QEMU runs, and 0, once, when it has ended."))

VM_DOWN = verdict_kind("vm_down", "A VM's QEMU process has ended.")
VM_CPU_WAIT = verdict_kind("vm_cpu_wait", "A VM is ready to run, and others hold the host's CPUs.")
