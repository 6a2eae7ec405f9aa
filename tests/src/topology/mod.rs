//! Machines, and the wires between them.

pub mod network;
pub mod node;
pub mod pod;
pub mod router;
pub mod tunnel;

use std::path::Path;

use anyhow::{Context, Result};

use crate::Machine;

const FORWARDING: &[(&str, &str)] = &[
    ("net/ipv4/ip_forward", "1"),
    ("net/ipv6/conf/all/forwarding", "1"),
];

/// Says whether bridged frames pass through the IP firewall.
fn set_bridge_netfilter(machine: &Machine, on: bool) -> Result<()> {
    let is_loaded = Path::new("/proc/sys/net/bridge").exists();
    if !on && !is_loaded {
        return Ok(());
    }
    let value = if on { "1" } else { "0" };
    machine
        .sysctl(&[
            ("net/bridge/bridge-nf-call-iptables", value),
            ("net/bridge/bridge-nf-call-ip6tables", value),
        ])
        .context("the kernel's br_netfilter module is not loaded")
}
