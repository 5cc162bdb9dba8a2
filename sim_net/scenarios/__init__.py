"""Scenario files: the bundled ones, reading and running one, and its report."""
