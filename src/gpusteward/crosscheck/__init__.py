"""`validate --cross-check`: what gpusteward sees, held against each vendor's own tool."""
