"""Serves the agent's Prometheus metrics."""
