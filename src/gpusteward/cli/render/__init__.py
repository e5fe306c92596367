"""Summarises nodes, GPUs and plans, and lays them out for a terminal."""
