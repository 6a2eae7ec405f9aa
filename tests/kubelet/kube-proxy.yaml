apiVersion: v1
kind: ServiceAccount
metadata: { name: kube-proxy, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: kube-proxy }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier" }
subjects: [{ kind: ServiceAccount, name: kube-proxy, namespace: kube-system }]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: kube-proxy, namespace: kube-system }
spec:
  selector: { matchLabels: { app: kube-proxy } }
  template:
    metadata: { labels: { app: kube-proxy } }
    spec:
      hostNetwork: true
      serviceAccountName: kube-proxy
      containers:
        - name: kube-proxy
          image: localhost/workloads:lab
          imagePullPolicy: Never
          command: [kube-proxy, "--config=/etc/kube-proxy/$(NODE_NAME)"]
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: KUBERNETES_SERVICE_HOST, value: api.lab.test }
            - { name: KUBERNETES_SERVICE_PORT, value: "6443" }
          securityContext: { privileged: true }
          startupProbe: { httpGet: { port: 10256, path: /healthz }, periodSeconds: 1, failureThreshold: 300 }
          volumeMounts: [{ name: config, mountPath: /etc/kube-proxy }]
      volumes: [{ name: config, configMap: { name: kube-proxy } }]
