"""Reads and writes checkpoints, apart from any framework."""
