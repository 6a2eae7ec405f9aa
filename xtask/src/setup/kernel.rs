//! What the lab needs of the kernel, tried in a namespace that is thrown away.

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use crate::process::{Run, command};

/// Each feature, its module if nothing loads that on demand, and a command that needs it.
const FEATURES: &[(&str, Option<&str>, &str)] = &[
    (
        "namespaces (in a container, they need CAP_SYS_ADMIN)",
        None,
        "true",
    ),
    ("the BPF filesystem", None, "mount -t bpf bpf /sys/fs/bpf"),
    ("veth devices", None, "ip link add type veth"),
    ("bridges", None, "ip link add type bridge"),
    ("VXLAN", None, "ip link add type vxlan id 1 dstport 8472"),
    (
        "bridge netfilter",
        Some("br_netfilter"),
        "test -d /proc/sys/net/bridge",
    ),
    ("IPv6", None, "test -d /proc/sys/net/ipv6"),
    ("nftables", None, "nft add table inet probe"),
    (
        "IPv4 NAT",
        None,
        "iptables -t nat -A POSTROUTING -j MASQUERADE",
    ),
    (
        "IPv6 NAT",
        None,
        "ip6tables -t nat -A POSTROUTING -j MASQUERADE",
    ),
];

pub fn ensure_root() -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "this needs root, to make network namespaces: run it under `sudo -E env \"PATH=$PATH\"`"
    );
    Ok(())
}

pub fn ensure_features() -> Result<()> {
    for &(feature, module, probe) in FEATURES {
        let works = || {
            let namespaces = ["--mount", "--net", "--pid", "--fork"];
            command("unshare")
                .args(namespaces)
                .args(probe.split(' '))
                .succeeds()
        };
        let load = |module| {
            eprintln!("     Loading the kernel module {module}");
            command("modprobe").arg(module).succeeds()
        };
        ensure!(
            works() || module.is_some_and(load) && works(),
            "the lab needs {feature}, which this kernel does not offer"
        );
    }
    Ok(())
}
