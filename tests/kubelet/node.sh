#!/bin/sh
# PID 1 of a node, in namespaces of its own or in a guest, and in the folder of its configuration.
# Every mount here is private to the node. $1 is where containerd is unpacked, and the rest are
# the node's name, address and kind.
set -eu
PATH=$1/usr/bin:$1/usr/sbin:$PATH
echo "$2" >/proc/sys/kernel/hostname

# The cgroup namespace makes the lab's cgroup the root. The BPF filesystem is left to the chart.
umount --recursive /sys
mount -t sysfs sysfs /sys
if [ "$4" != CgroupV1 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
else
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        folder=/sys/fs/cgroup/${controllers#name=}
        case $controllers in
        "") mount --mkdir -t cgroup2 cgroup2 "${folder}unified" ;;
        name=*) mount --mkdir -t cgroup -o "none,$controllers" cgroup "$folder" ;;
        *) mount --mkdir -t cgroup -o "$controllers" cgroup "$folder" ;;
        esac
    done </proc/self/cgroup
fi

mount -t tmpfs tmpfs /var/lib
mount -t tmpfs tmpfs /var/log
mount --mkdir -t tmpfs tmpfs /run/containerd

# The kubelet insists on these settings of the whole machine. It is shown files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /var/lib)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

containerd --config containerd.toml >containerd.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
for image in ../sluice.tar ../workloads.tar; do
    ctr --namespace k8s.io images import "$image"
done
kubelet --config kubelet.json --kubeconfig ../kubeconfig --node-ip "$3" &
wait "$!"
