"""Suites for one node: speed, memory, quality and downloads."""
