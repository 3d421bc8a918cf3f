"""The catalogue. A mild fault is about twice the limit for a caution, a severe one twice a warning's."""
