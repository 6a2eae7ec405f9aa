//! Who is measured, and against whom.

use std::fmt;

use clap::ValueEnum;
use lab::Proxy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    Iptables,
    Nftables,
    SluiceTc,
    SluiceXdp,
    /// An XDP program that only sends each frame back: the limit for any forwarder
    EmptyXdp,
}

impl Contender {
    pub fn proxy(self) -> Proxy {
        match self {
            Self::Iptables => Proxy::IPTABLES,
            Self::Nftables => Proxy::NFTABLES,
            Self::SluiceTc => Proxy::SLUICE_ALL,
            Self::SluiceXdp => Proxy::SLUICE_XDP,
            Self::EmptyXdp => Proxy::None,
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iptables => "kube-proxy, iptables",
            Self::Nftables => "kube-proxy, nftables",
            Self::SluiceTc => "Sluice, TC",
            Self::SluiceXdp => "Sluice, XDP",
            Self::EmptyXdp => "empty XDP program",
        })
    }
}

/// `contender` must reach `ratio` times the fastest of `rivals`.
pub struct Target {
    pub contender: Contender,
    pub rivals: &'static [Contender],
    pub ratio: f64,
}
