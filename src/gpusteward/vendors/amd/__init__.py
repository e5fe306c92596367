"""AMD's GPUs, on the amdgpu kernel driver. KFD is the part of amdgpu that ROCm computes through."""
