"""The OpenAI API: its request bodies, routes and replies."""
