apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpusteward-critical-pods
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
spec:
  {{- include "gpusteward.quota" . | nindent 2 }}
