apiVersion: v1
kind: ConfigMap
metadata: { name: dns }
data:
  # Each pod answers with its own address. As under kubeadm, it turns unready and then lingers.
  Corefile: |
    . {
      ready
      health {
        lameduck 5s
      }
      template IN A {
        answer "{{ .Name }} 0 IN A {$POD_IP}"
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: dns }
spec:
  selector: { matchLabels: { app: dns } }
  template:
    metadata: { labels: { app: dns } }
    spec:
      containers:
        - name: coredns
          image: localhost/workloads:lab
          command: [coredns, -conf=/etc/coredns/Corefile]
          env: [{ name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }]
          readinessProbe: { httpGet: { port: 8181, path: /ready }, periodSeconds: 1, failureThreshold: 1 }
          volumeMounts: [{ name: config, mountPath: /etc/coredns }]
      volumes: [{ name: config, configMap: { name: dns } }]
---
apiVersion: v1
kind: Service
metadata: { name: dns }
spec:
  selector: { app: dns }
  ports: [{ port: 53, protocol: UDP }]
