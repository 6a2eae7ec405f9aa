{{- if or .Values.cleanup.everywhere .Values.cleanup.nodeSelector }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-cleanup
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.selector" . | nindent 6 }}
      app.kubernetes.io/component: cleanup
  template:
    {{- include "sluice.onEveryNode" (list . "cleanup") | nindent 4 }}
      {{- if .Values.besideKubeProxy }}
      serviceAccountName: {{ .Release.Name | quote }}
      # It answers health checks until it sees kube-proxy's process.
      hostPID: true
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      nodeSelector:
        {{- $labels := .Values.cleanup.everywhere | ternary dict .Values.cleanup.nodeSelector }}
        {{- merge (dict "kubernetes.io/os" "linux") $labels | toYaml | nindent 8 }}
      # This fails while an agent runs, and the kubelet tries again. So a ready pod is a clean node.
      initContainers:
        - name: cleanup
          {{- include "sluice.image" . | nindent 10 }}
          command: [sluice, cleanup]
          {{- if .Values.besideKubeProxy }}
          # It serves the node in the agent's place until kube-proxy does.
          args:
            - --after-kube-proxy
            - --
            {{- include "sluice.flags" . | nindent 12 }}
          env:
            {{- include "sluice.env" . | nindent 12 }}
          {{- end }}
          # It puts sysctls back.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "sluice.mounts" . | nindent 10 }}
      containers:
        {{- include "sluice.done" . | nindent 8 }}
{{- end }}
