"""What all probes share: scope, owners, the kernel's tables and the span budget."""
