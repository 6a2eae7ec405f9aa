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
    metadata:
      labels:
        {{- include "sluice.labels" . | nindent 8 }}
        app.kubernetes.io/component: cleanup
    spec:
      {{- include "sluice.onEveryNode" . | nindent 6 }}
      automountServiceAccountToken: false
      nodeSelector:
        {{- $labels := .Values.cleanup.everywhere | ternary dict .Values.cleanup.nodeSelector }}
        {{- merge (dict "kubernetes.io/os" "linux") $labels | toYaml | nindent 8 }}
      # This fails while an agent runs, and the kubelet tries again. So a ready pod is a clean node.
      initContainers:
        - name: cleanup
          {{- include "sluice.image" . | nindent 10 }}
          command: [sluice, cleanup]
          # It puts sysctls back.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: bpffs
              mountPath: /sys/fs/bpf
      containers:
        # With no BPF filesystem, this finds nothing to remove.
        - name: done
          {{- include "sluice.image" . | nindent 10 }}
          command: [sluice, cleanup, --then-wait]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
{{- end }}
