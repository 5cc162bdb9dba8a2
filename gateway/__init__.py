"""An OpenAI-compatible HTTP server and a dashboard, on top of the client."""
