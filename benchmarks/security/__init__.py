"""Suites for a swarm among strangers: audits, floods, chaos and fuzzing."""
