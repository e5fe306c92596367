{{/*
A Job that runs `gpusteward hook EVENT`, with an account that lasts only as long as it does.
Takes root, event, when (Helm's name for the moment), clusterRules and perhaps rules.
*/}}
{{- define "gpusteward.hook" -}}
{{- $name := printf "gpusteward-%s" .event }}
{{- $namespace := .root.Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  {{- include "gpusteward.hook.marks" (list . -2) | nindent 2 }}
---
# The release's quota is gone before an uninstall's Job starts, and may not exist before an upgrade's.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  {{- include "gpusteward.hook.marks" (list . -2) | nindent 2 }}
spec:
  {{- include "gpusteward.quota" . | nindent 2 }}
{{- range $kind, $rules := dict "ClusterRole" .clusterRules "Role" .rules }}
{{- if $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  {{- include "gpusteward.hook.marks" (list $ -2) | nindent 2 }}
rules:
  {{- trim $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  {{- include "gpusteward.hook.marks" (list $ -1) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: "{{ $namespace }}"}
{{- end }}
{{- end }}
---
{{- $pod := include "gpusteward.hook.pod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod cannot be edited, so `kubectl apply` needs a new name for a new one. */}}
  name: {{ $name }}-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ $namespace }}
  {{- include "gpusteward.hook.marks" (list . 0) | nindent 2 }}
spec:
  backoffLimit: 3
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 3600
  template:
    {{- $pod | nindent 4 }}
{{- end }}

{{- define "gpusteward.hook.marks" -}}
labels:
  {{- include "gpusteward.labels" (first .).root | nindent 2 }}
annotations:
  helm.sh/hook: {{ (first .).when }}
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "gpusteward.hook.pod" -}}
{{- $values := .root.Values -}}
metadata:
  # Not app.kubernetes.io/name=gpusteward, or the controller would count it as an operand.
  labels: {app.kubernetes.io/name: gpusteward-hook, app.kubernetes.io/component: hook}
spec:
  serviceAccountName: gpusteward-{{ .event }}
  restartPolicy: Never
  {{- include "gpusteward.placement" .root | nindent 2 }}
  containers:
    - name: hook
      image: {{ include "gpusteward.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        - hook
        - {{ .event }}
        - --namespace={{ .root.Release.Namespace }}
        - --log-format={{ $values.logFormat | default "json" }}
      resources: {{ toJson $values.controller.resources }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
{{- end }}
