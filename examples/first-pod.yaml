# A pod that runs one kernel on one NVIDIA GPU. The image exists only in the lab. On a real
# cluster, name a CUDA image, and for another vendor ask for amd.com/gpu or gpu.intel.com/i915.
apiVersion: v1
kind: Pod
metadata:
  name: first-pod
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: lab.local/vectoradd:1
      resources:
        limits: {nvidia.com/gpu: 1}
