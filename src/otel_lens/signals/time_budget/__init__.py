"""Where each application span's time went."""

NEEDS = ("context", "cpu", "process")
