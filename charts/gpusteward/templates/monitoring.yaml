{{- /* An upgrade with --reuse-values may bring none of these values, or only some. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $ours := include "gpusteward.labels" . | fromYaml }}

{{- if dig "serviceMonitor" "enabled" false $monitoring }}
{{- $exporters := (.Files.Get "files/vendors.yaml" | fromYaml).exporters }}
{{- range $component := concat (list "controller" "agent") $exporters }}
{{- $selector := dict "app.kubernetes.io/name" "gpusteward" "app.kubernetes.io/component" $component }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpusteward-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) $selector $ours | toJson }}
spec:
  clusterIP: None
  # A pod that is not ready has the most to tell.
  publishNotReadyAddresses: true
  selector: {{ toJson $selector }}
  ports:
    - {name: metrics, port: 8081, targetPort: {{ hasSuffix "exporter" $component | ternary "metrics" "health" }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gpusteward-{{ $component }}
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (dict) (dig "serviceMonitor" "labels" dict $monitoring) $ours | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  endpoints:
    - port: metrics
      interval: {{ dig "serviceMonitor" "interval" "30s" $monitoring }}
      {{- if ne $component "controller" }}
      honorLabels: true
      relabelings:
        # These name whoever holds a GPU, so an idle one must not get the agent's.
        - {action: labeldrop, regex: namespace|pod|container}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        # Unlike the pod's address, this outlasts an upgrade.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
      {{- end }}
{{- end }}
{{- end }}

{{- if dig "alerts" "enabled" false $monitoring }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpusteward
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (dig "alerts" "labels" dict $monitoring) $ours | toJson }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}

{{- if dig "dashboard" "enabled" false $monitoring }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpusteward-dashboard
  namespace: {{ dig "dashboard" "namespace" "" $monitoring | default .Release.Namespace | quote }}
  labels: {{ merge (dict) (dig "dashboard" "labels" (dict "grafana_dashboard" "1") $monitoring) $ours | toJson }}
data:
  gpusteward.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
