"""`validate --cross-check`: compares what gpusteward sees with each vendor's own tool."""
