apiVersion: v2
name: sluice
description: A kube-proxy replacement in Rust and eBPF
type: application
version: 0.1.0
appVersion: 0.1.0
# A DaemonSet's maxSurge, on which upgrades rest, is stable from here on.
kubeVersion: ">=1.25.0-0"
