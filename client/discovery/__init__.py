"""Which nodes there are, what this client knows of each, and which of them a session should use."""
