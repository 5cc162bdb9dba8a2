"""The daemon: it offers layers, holds sessions, and batches their work."""
