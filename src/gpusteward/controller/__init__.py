"""The cluster side: writes each node's spec, runs the DaemonSets, and publishes agents' reports.

`manager` holds the queues. `node` is the path of a label, and `disruption` that of an eviction.
"""
