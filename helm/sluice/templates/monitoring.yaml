{{- define "sluice.monitoringMetadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- merge (include "sluice.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  {{- include "sluice.monitoringMetadata" . | nindent 2 }}
spec:
  clusterIP: None
  # An agent that is not ready is the one worth scraping.
  publishNotReadyAddresses: true
  selector:
    {{- include "sluice.selector" . | nindent 4 }}
    app.kubernetes.io/component: agent
  ports:
    - name: metrics
      port: {{ include "sluice.port" .Values.config.metricsBindAddress | default 10249 }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  {{- include "sluice.monitoringMetadata" . | nindent 2 }}
spec:
  # The alerts look for job="sluice".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "sluice.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  {{- include "sluice.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  {{- include "sluice.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  sluice.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
