"""Suites for several nodes: routes, distance, failover, placement and plans."""
