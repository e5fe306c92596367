{{- $choice := .Values.deviceClasses | default "auto" }}
{{- $served := .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
{{- if or (eq $choice "always") (and (eq $choice "auto") $served) }}
{{- $ours := `device.attributes["gpusteward.io"]` }}
{{- /* A container can do nothing with a VM's device, so no class has both kinds. */}}
{{- $forContainers := printf `%s.mode == "container"` $ours }}
{{- $classes := dict "gpu" $forContainers "vm" (printf `%s.mode != "container"` $ours) }}
{{- range $vendor := (.Files.Get "files/vendors.yaml" | fromYaml).names }}
{{- $_ := set $classes $vendor (printf `%s && %s.vendor == "%s"` $forContainers $ours $vendor) }}
{{- end }}
{{- range $name, $expression := $classes }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}.gpusteward.io
  labels:
    {{- include "gpusteward.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: >-
          device.driver == "gpusteward.io" && {{ $expression }}
{{- end }}
{{- end }}
