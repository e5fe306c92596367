"""A Kubernetes cluster on one machine: its control plane, its nodes and their supervisor."""
