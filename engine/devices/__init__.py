"""Finding, trying and choosing the device on which a node computes."""
