# These pods ignore SIGTERM, so they serve for some seconds after they leave their slice, as any must
# for a clean rollout. Without their requests, a busy node would starve them.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: web }
spec:
  selector: { matchLabels: { app: web } }
  updateStrategy: { rollingUpdate: { maxSurge: 100%, maxUnavailable: 0 } }
  template:
    metadata: { labels: { app: web } }
    spec:
      terminationGracePeriodSeconds: 6
      containers:
        - name: web
          image: localhost/workloads:lab
          args: [as-a-server]
          resources: { requests: { cpu: 200m } }
          startupProbe: { tcpSocket: { port: 9376 }, periodSeconds: 1, failureThreshold: 300 }
---
apiVersion: v1
kind: Service
metadata: { name: web }
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  healthCheckNodePort: 32000
  selector: { app: web }
  ports: [{ port: 80, targetPort: 9376, nodePort: 30080 }]
---
apiVersion: v1
kind: Service
metadata: { name: web-anywhere }
spec:
  type: NodePort
  selector: { app: web }
  ports: [{ port: 80, targetPort: 9376, nodePort: 30081 }]
---
# The pods of these two dial for the test.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: client }
spec:
  selector: { matchLabels: { app: client } }
  template:
    metadata: { labels: { app: client } }
    spec:
      containers:
        - name: client
          image: localhost/workloads:lab
          args: [as-a-server]
          resources: { requests: { cpu: 200m } }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: host }
spec:
  selector: { matchLabels: { app: host } }
  template:
    metadata: { labels: { app: host } }
    spec:
      hostNetwork: true
      containers:
        - name: host
          image: localhost/workloads:lab
          args: [as-a-server]
          resources: { requests: { cpu: 200m } }
