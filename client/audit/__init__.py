"""Checking a route's tokens on other nodes."""
