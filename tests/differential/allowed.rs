//! Where Sluice may differ from a mode of kube-proxy: the rows of `docs/compatibility.md`.

use lab::KubeProxyMode::{self, Iptables, Nftables};
use serde_json::Value;

use crate::{
    manifests::Manifests,
    observe::{Fate, Fates},
    path::{Client, Door, Path},
};

/// What the three proxies did on one path.
pub struct Comparison<'a> {
    pub path: Path,
    pub manifests: &'a Manifests,
    pub settings: &'a Value,
    pub sluice: &'a Fates,
    pub iptables: &'a Fates,
    pub nftables: &'a Fates,
}

pub struct Allowance {
    /// The row's first cell.
    pub case: &'static str,
    modes: &'static [KubeProxyMode],
    covers: fn(&Comparison) -> bool,
}

pub const ALLOWANCES: &[Allowance] = &[
    Allowance {
        case: "Unknown port on a ClusterIP",
        modes: &[Iptables],
        covers: |it| {
            it.path.door == Door::ClusterIp
                && !it.is_to_a_port()
                && it.are(Fate::Refused, Fate::PassedOn, Fate::Refused)
        },
    },
    Allowance {
        case: "Unknown address in the Service range",
        modes: &[Nftables],
        covers: |it| {
            it.path.door == Door::ClusterIp && it.are(Fate::PassedOn, Fate::PassedOn, Fate::Dropped)
        },
    },
    Allowance {
        case: "Unknown port on a LoadBalancer IP, whose route leads back to the sender",
        modes: &[Iptables, Nftables],
        covers: |it| {
            (it.path.client, it.path.door) == (Client::Outside, Door::LoadBalancer)
                && !it.is_to_a_port()
                && it.are(Fate::Dropped, Fate::PassedOn, Fate::PassedOn)
        },
    },
    Allowance {
        case: "The node connects to an externalIP or LoadBalancer IP that has no endpoints",
        modes: &[Iptables],
        covers: |it| {
            it.path.client == Client::Host
                && matches!(it.path.door, Door::ExternalIp | Door::LoadBalancer)
                && it.are(Fate::Refused, Fate::PassedOn, Fate::Refused)
        },
    },
    Allowance {
        case: "A source outside `loadBalancerSourceRanges`, with no endpoints",
        modes: &[Iptables],
        covers: |it| {
            let unguarded = match it.path.client {
                Client::Host => Fate::PassedOn,
                _ => Fate::Refused,
            };
            it.path.door == Door::LoadBalancer
                && !it.manifests.spec("loadBalancerSourceRanges").is_null()
                && it.are(Fate::Dropped, unguarded, Fate::Dropped)
        },
    },
    Allowance {
        case: "A `Local` NodePort with no local endpoint, on an address that has no NodePorts",
        modes: &[Iptables],
        covers: |it| {
            it.path.door.is_node_port()
                && it.manifests.spec("externalTrafficPolicy") == "Local"
                && it.are(Fate::Refused, Fate::Dropped, Fate::Refused)
        },
    },
    Allowance {
        case: "NodePorts without `nodePortAddresses`",
        modes: &[Nftables],
        covers: |it| {
            it.path.door == Door::SecondNodePort
                && it.settings["nodePortAddresses"] == Value::Array(Vec::new())
                && it.nftables.are(&Fate::Refused)
        },
    },
    Allowance {
        case: "NodePorts on 127.0.0.1",
        modes: &[Nftables],
        covers: |it| it.path.door == Door::LoopbackNodePort && it.nftables.are(&Fate::Refused),
    },
];

impl Comparison<'_> {
    pub fn is_as_documented(&self) -> bool {
        let is_allowed = |mode| {
            let mut allowances = ALLOWANCES.iter();
            allowances.any(|allowed| allowed.modes.contains(&mode) && (allowed.covers)(self))
        };
        (self.sluice == self.iptables || is_allowed(Iptables))
            && (self.sluice == self.nftables || is_allowed(Nftables))
    }

    fn are(&self, sluice: Fate, iptables: Fate, nftables: Fate) -> bool {
        let fates = [self.sluice, self.iptables, self.nftables].into_iter();
        fates
            .zip([sluice, iptables, nftables])
            .all(|(fates, only)| fates.are(&only))
    }

    fn is_to_a_port(&self) -> bool {
        let mut ports = self.manifests.ports.iter();
        ports.any(|port| (port.protocol, port.number) == (self.path.protocol, self.path.to.port()))
    }
}
