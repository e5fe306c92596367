# OpenShift admits a privileged pod only if its account may use this constraint. Elsewhere the right means nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpusteward-privileged
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpusteward-privileged
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "gpusteward.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpusteward-privileged}
subjects:
  {{- /* The operands that need no API run as default, which outlasts an uninstall as the drivers do. */}}
  {{- range list "gpusteward-agent" "gpusteward-vgpu-device-manager" "gpusteward-amd-metrics-exporter" "default" }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: "{{ $.Release.Namespace }}"}
  {{- end }}
