"""One request on the swarm: its route, flow control, failure detection and failover."""
