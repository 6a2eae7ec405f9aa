//! The kernel's interfaces, other than BPF.

pub mod classic;
pub mod conntrack;
pub mod cpu;
pub mod firewall;
pub mod links;
pub mod netdev;
pub mod netlink;
pub mod nflog;
pub mod nftables;
pub mod route;
