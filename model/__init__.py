"""A checkpoint without torch: its shape, its fingerprint, its files and its text."""
