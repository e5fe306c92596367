# The agent and the vendors' containers are privileged. The controller would pass as restricted.
apiVersion: v1
kind: Namespace
metadata:
  name: gpusteward
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
  annotations:
    # The chart's last Job runs here after everything else is deleted, and clears the Nodes.
    argocd.argoproj.io/sync-options: Delete=false
    # On OpenShift, a default node selector for projects would keep the agent off the GPU nodes.
    openshift.io/node-selector: ""
