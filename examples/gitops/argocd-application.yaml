# An Application for the chart, with the namespace that it needs.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: gpusteward
  namespace: argocd
  finalizers: [resources-finalizer.argocd.argoproj.io]
spec:
  project: default
  destination: {server: "https://kubernetes.default.svc", namespace: gpusteward}
  sources:
    - repoURL: https://git.example.com/team/gpusteward.git
      path: charts/gpusteward
      helm:
        valuesObject:
          image: {repository: registry.example.com/team}
    - repoURL: https://git.example.com/team/gpusteward.git
      path: examples/gitops
      directory: {include: namespace.yaml}
  # For runtimeClass.create. The chart cannot see from here that the class exists, and a handler cannot be changed.
  ignoreDifferences:
    - {group: node.k8s.io, kind: RuntimeClass, jsonPointers: [/handler]}
  syncPolicy:
    syncOptions: [RespectIgnoreDifferences=true]
