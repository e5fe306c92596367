{{- define "gpusteward.image" -}}
{{- $repository := required "Set image.repository to the registry that holds your gpusteward image." .Values.image.repository -}}
{{- $version := .Values.image.version | default .Chart.AppVersion -}}
{{ trimSuffix "/" $repository }}/{{ .Values.image.image }}{{ hasPrefix "sha256:" $version | ternary "@" ":" }}{{ $version }}
{{- end }}

{{- define "gpusteward.labels" -}}
app.kubernetes.io/name: gpusteward
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the controller needs to know to write the agent's DaemonSet. */}}
{{- define "gpusteward.agent" -}}
image: {{ include "gpusteward.image" . | quote }}
pullPolicy: {{ .Values.image.pullPolicy }}
pullSecrets: {{ toJson .Values.image.pullSecrets }}
priorityClassName: {{ .Values.agent.priorityClassName | quote }}
resources: {{ toJson .Values.agent.resources }}
logFormat: {{ .Values.logFormat | default "json" }}
{{- end }}

{{/* Where, and as whom, the controller and the hooks run. */}}
{{- define "gpusteward.placement" -}}
priorityClassName: {{ .Values.controller.priorityClassName | quote }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.controller.nodeSelector | toJson }}
tolerations:
  - key: {{ dig "validation" "taintKey" "gpusteward.io/not-ready" .Values.policy | quote }}
    operator: Exists
  # On a single node, nobody else could lift it.
  - {key: gpusteward.io/changing, operator: Exists}
  {{- with .Values.controller.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- /* The image names its user. OpenShift gives one of its own, and refuses a pod that asks for another. */}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* GKE admits the critical priority classes only under a quota for them. The limit is never reached. */}}
{{- define "gpusteward.quota" -}}
hard: {pods: 1G}
scopeSelector:
  matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
