apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "sluice.configName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
immutable: true
data:
  config.yaml: |
    {{- include "sluice.config" . | nindent 4 }}
