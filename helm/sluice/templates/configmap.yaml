{{- $configs := dict (include "sluice.configName" .) (include "sluice.config" .) }}
{{- /* Pods that a rollout has yet to replace need their own to start again, as after a reboot. */}}
{{- with $agents := lookup "apps/v1" "DaemonSet" .Release.Namespace .Release.Name }}
{{- $newest := (first $agents.spec.template.spec.volumes).configMap.name }}
{{- $isRolledOut := eq (int $agents.status.updatedNumberScheduled) (int $agents.status.desiredNumberScheduled) }}
{{- range (lookup "v1" "ConfigMap" $.Release.Namespace "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- $isOurs := and (eq (get $labels "app.kubernetes.io/name") "sluice") (eq (get $labels "app.kubernetes.io/instance") $.Release.Name) }}
{{- if and $isOurs (hasKey (.data | default dict) "config.yaml") (or (eq .metadata.name $newest) (not $isRolledOut)) }}
{{- $_ := set $configs .metadata.name (get .data "config.yaml" | trimSuffix "\n") }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $config := $configs }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "sluice.labels" $ | nindent 4 }}
immutable: true
data:
  config.yaml: {{ print $config "\n" | toJson }}
{{- end }}
