"""Works out where a thread's time went: finds its current span, and adds up that span's waits."""
