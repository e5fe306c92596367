"""The DaemonSets that the controller runs: the operands and the agent."""
