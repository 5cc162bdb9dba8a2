"""Which layers a node holds, and how it divides its memory."""
