"""The smallest vendor: whole GPUs, each with one render node.

To add it to gpusteward, copy this folder to `src/gpusteward/vendors/toy`, add the line
`"gpusteward.vendors.toy",` to `vendors/registry.py`, and run `make generate`.
"""
