"""Chaos, crowds, liars and floods, for the tests and the benchmarks."""
