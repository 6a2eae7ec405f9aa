{{- if not .Values.cleanup.everywhere }}
{{- $health := .Values.config.healthzBindAddress | default "" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sluice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  # The new agent starts beside the old one and takes the node over, so no health port closes.
  # For that the pod declares no ports: the scheduler would see them clash.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        {{- include "sluice.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "sluice.onEveryNode" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: agent
          {{- include "sluice.image" . | nindent 10 }}
          command: [sluice]
          args:
            {{- include "sluice.run" . | nindent 12 }}
          env:
            {{- include "sluice.nodeName" . | nindent 12 }}
          securityContext:
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON]
            seccompProfile:
              type: RuntimeDefault
          # Two agents share the health port during an upgrade, so readiness asks the process.
          readinessProbe:
            exec:
              command: [sluice, ready]
            periodSeconds: 5
            timeoutSeconds: 5
          # Liveness does not depend on the API server. The delay is for the verifier.
          livenessProbe:
            httpGet:
              {{- if regexMatch `^127\.0\.0\.1(:|$)` $health }}
              host: 127.0.0.1
              {{- end }}
              path: /livez
              port: {{ include "sluice.port" $health | default 10256 }}
            initialDelaySeconds: 60
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/sluice
              readOnly: true
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: HostToContainer
            - name: xtables-lock
              mountPath: /run/xtables.lock
              readOnly: true
      {{- if .Values.prepareNode }}
      initContainers:
        - name: prepare-node
          {{- include "sluice.image" . | nindent 10 }}
          command: [sluice]
          args:
            {{- include "sluice.run" . | nindent 12 }}
            - --init-only
          env:
            {{- include "sluice.nodeName" . | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/sluice
              readOnly: true
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: Bidirectional
      {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "sluice.configName" . }}
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        # Held while the rules that kube-proxy left in legacy iptables are removed.
        - name: xtables-lock
          hostPath:
            path: /run/xtables.lock
            type: FileOrCreate
{{- end }}
