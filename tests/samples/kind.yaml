# What kind adds to kubeadm's file, in the ConfigMap as `kubectl get -o yaml` prints it.
apiVersion: v1
data:
  config.conf: |-
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    bindAddress: 0.0.0.0
    clientConnection:
      kubeconfig: /var/lib/kube-proxy/kubeconfig.conf
    clusterCIDR: 10.244.0.0/16,fd00:10:244::/48
    conntrack:
      maxPerCore: 0
      min: null
      tcpBeLiberal: true
    featureGates:
      NFTablesProxyMode: true
    iptables:
      minSyncPeriod: 1s
    kind: KubeProxyConfiguration
    mode: nftables
  kubeconfig.conf: |-
    apiVersion: v1
    kind: Config
kind: ConfigMap
metadata:
  annotations:
    kubeadm.kubernetes.io/component-config.hash: sha256:0
  creationTimestamp: "2025-01-01T00:00:00Z"
  labels:
    app: kube-proxy
  name: kube-proxy
  namespace: kube-system
  resourceVersion: "271"
