"""A small Kubernetes client: requests, informers, a keyed queue and a Lease."""
