"""Finding reasoning and tool calls in an answer as it streams."""
