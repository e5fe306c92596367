"""Previews a change by dry-running the agent's planner and the controller's rollout."""
