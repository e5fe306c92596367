"""The public kinds, labels and conditions, as data. Nothing here talks to a cluster or a host.

The kinds are in `policy` (with `policy_status`), `profile` and `node`. The docstring of a model and
the `doc` of its fields are published in the CRDs, and a field's name is its name on the wire.
"""
