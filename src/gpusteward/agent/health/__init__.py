"""Probes the GPUs, keeps their verdicts, and chooses the repairs."""
