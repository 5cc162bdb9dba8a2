"""From a step's arrival to its output: sessions, scheduling, batches and caches."""
