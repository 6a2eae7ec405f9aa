{{/* Two agents cannot share a node, so a release's name is all that its objects need. */}}
{{- define "sluice.selector" -}}
app.kubernetes.io/name: sluice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sluice.labels" -}}
{{ include "sluice.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "sluice.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What the agent's pod and the cleanup's have in common. */}}
{{- define "sluice.onEveryNode" -}}
hostNetwork: true
# The cluster's DNS is a Service, which does not work until Sluice does.
dnsPolicy: Default
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "sluice.apiServers" -}}
{{- $hosts := .Values.apiServer.host }}
{{- if not $hosts }}
{{- fail "set apiServer.host to the API server's own address: its ClusterIP does not work until Sluice does. `kubectl get endpointslice kubernetes --namespace default` shows it" }}
{{- end }}
{{- $urls := list }}
{{- range kindIs "string" $hosts | ternary (list $hosts) $hosts }}
{{- $host := contains ":" . | ternary (printf "[%s]" .) . }}
{{- $urls = printf "https://%s:%d" $host (int $.Values.apiServer.port) | append $urls }}
{{- end }}
{{- join "," $urls }}
{{- end }}

{{- define "sluice.config" -}}
{{- $config := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- if .Values.monitoring.serviceMonitor }}
{{- $_ := set $config "metricsBindAddress" "0.0.0.0:10249" }}
{{- end }}
{{- range $field, $value := .Values.config }}
{{- /* A copy of kube-proxy's file has "" for each default. */}}
{{- if ne (toJson $value) `""` }}
{{- $_ := set $config $field $value }}
{{- end }}
{{- end }}
{{- /* That copy also names a kubeconfig, which this pod does not have. */}}
{{- omit $config "clientConnection" | toYaml }}
{{- end }}

{{/* Named for its content, so that an old pod keeps its own configuration during a rollout. */}}
{{- define "sluice.configName" -}}
{{ .Release.Name }}-{{ include "sluice.config" . | sha256sum | trunc 10 }}
{{- end }}

{{/* The port of an address such as 0.0.0.0:10256 or [::]:10256, if it has one. */}}
{{- define "sluice.port" -}}
{{ regexFind `^([^:]*|\[.*\]):\d+$` (. | default "") | regexFind `\d+$` }}
{{- end }}

{{- define "sluice.run" -}}
- run
- --config=/etc/sluice/config.yaml
- --hostname-override=$(NODE_NAME)
- {{ printf "--master=%s" (include "sluice.apiServers" .) | quote }}
- --fast-path={{ .Values.fastPath | default "off" }}
- --algorithm={{ .Values.algorithm }}
{{- with .Values.xdp }}
- {{ printf "--xdp=%s" (join "," .) | quote }}
{{- end }}
{{- with int .Values.maxFlows }}
- --max-flows={{ . }}
{{- end }}
{{- end }}

{{- define "sluice.nodeName" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef:
      fieldPath: spec.nodeName
{{- end }}
