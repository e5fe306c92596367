{{- $class := .Values.runtimeClass | default dict }}
{{- if $class.create }}
{{- $name := $class.name | default "nvidia" }}
{{- $found := lookup "node.k8s.io/v1" "RuntimeClass" "" $name }}
{{- $notes := dig "metadata" "annotations" dict $found }}
{{- $owner := list (get $notes "meta.helm.sh/release-name") (get $notes "meta.helm.sh/release-namespace") }}
{{- if or (not $found) (deepEqual $owner (list .Release.Name .Release.Namespace)) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
  annotations:
    # Argo CD renders without a cluster, so the class may be somebody else's after all.
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
handler: {{ $class.handler | default "runc" | quote }}
{{- end }}
{{- end }}
