"""Swarms on one machine: real processes on loopback, or an in-memory network in virtual time."""
