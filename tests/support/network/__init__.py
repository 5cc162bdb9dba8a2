"""Nodes, hosts, proxies and port forwarding that tests set up for themselves."""
