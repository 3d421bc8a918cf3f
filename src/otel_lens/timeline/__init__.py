"""Where a thread's time went: how its current span is found, and the ledger of its waits."""
