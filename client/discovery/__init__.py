"""Which nodes there are, and what this client knows of each."""
