"""The lab: real Kubernetes over simulated GPUs, for tests, soaks, benchmarks and the demo."""
