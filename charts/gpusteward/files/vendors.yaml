# Generated from src/gpusteward/vendors by `make generate`.
names:
- nvidia
- amd
- intel
exporters:
- dcgm-exporter
- amd-metrics-exporter
