"""The CPU backend's arithmetic, one file for each kind of operation."""
