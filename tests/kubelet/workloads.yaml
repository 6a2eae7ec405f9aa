# These pods go on serving for two seconds after they leave their slice, as any must for a clean rollout.
apiVersion: apps/v1
kind: Deployment
metadata: { name: web }
spec:
  replicas: 2
  selector: { matchLabels: { app: web } }
  template:
    metadata: { labels: { app: web } }
    spec:
      terminationGracePeriodSeconds: 3
      containers:
        - name: web
          image: localhost/workloads:lab
          args: [as-a-server]
          readinessProbe: { tcpSocket: { port: 8080 }, periodSeconds: 1 }
          lifecycle: { preStop: { sleep: { seconds: 2 } } }
---
apiVersion: v1
kind: Service
metadata: { name: web }
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
  selector: { app: web }
  ports: [{ port: 80, targetPort: 8080, nodePort: 30080 }]
---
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
---
# The test makes its sockets in this pod's network namespace.
apiVersion: v1
kind: Pod
metadata: { name: client }
spec:
  containers: [{ name: client, image: "localhost/workloads:lab", args: [as-the-client] }]
