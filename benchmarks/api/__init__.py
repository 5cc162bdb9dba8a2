"""Suites for the gateway."""
