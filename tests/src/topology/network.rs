//! The pod networks, each built as the CNI plugin that it stands for builds it.

use std::{fmt, process::Command};

use anyhow::{Context, Result};

use super::set_bridge_netfilter;
use crate::{
    Family, Machine, UPLINK,
    address::{self, Addresses, GATEWAY, PODS, pod_subnet},
};

pub(super) const BRIDGE: &str = "cni0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// A host route to each pod, over a veth that has no address, as with Calico.
    Routed,
    /// A bridge on each node, and routes between the nodes, as with kindnet or kube-router.
    Bridge { netfilter: bool },
    /// A bridge on each node, and VXLAN between the nodes, as with flannel.
    Vxlan,
}

impl Network {
    pub const ALL: [Self; 4] = [
        Self::Routed,
        Self::Bridge { netfilter: true },
        Self::Bridge { netfilter: false },
        Self::Vxlan,
    ];

    pub fn has_bridge(self) -> bool {
        self != Self::Routed
    }

    pub(super) fn pod_mtu(self) -> u16 {
        // VXLAN over IPv6 adds 70 bytes.
        if self == Self::Vxlan { 1430 } else { 1500 }
    }

    /// Sets up node `index` in a cluster of `size` nodes.
    pub(super) fn install(self, node: &Machine, index: u8, size: u8) -> Result<()> {
        if self.has_bridge() {
            self.add_bridge(node, index)?;
        }
        let peers = (0..size).filter(|&peer| peer != index);
        for family in Family::BOTH {
            self.add_firewall(node, index, family)?;
            if self == Self::Vxlan {
                self.add_overlay(node, index, peers.clone(), family)?;
            }
        }
        if self != Self::Vxlan {
            for peer in peers {
                node.ip(&pod_subnet(peer).route_via(address::of_node(peer)))?;
            }
        }
        Ok(())
    }

    fn add_bridge(self, node: &Machine, index: u8) -> Result<()> {
        let subnet = pod_subnet(index);
        let gateway = subnet.host(GATEWAY);
        node.ip(&format!(
            "link add {BRIDGE} address {} mtu {} up type bridge mcast_snooping 0\n{}",
            gateway.mac_text(),
            self.pod_mtu(),
            subnet.assign(gateway, BRIDGE),
        ))?;
        set_bridge_netfilter(node, self != Self::Bridge { netfilter: false })
    }

    fn add_overlay(
        self,
        node: &Machine,
        index: u8,
        peers: impl Iterator<Item = u8>,
        family: Family,
    ) -> Result<()> {
        let device = family.pick("flannel.1", "flannel-v6.1");
        let tunnel_end = |index| -> Addresses { pod_subnet(index).host(0) };
        node.ip(&format!(
            "link add {device} address {} mtu {} up \
                 type vxlan id 1 local {} dev {UPLINK} dstport 8472 nolearning
             address add {} dev {device}",
            tunnel_end(index).mac_text(),
            self.pod_mtu(),
            node.address(family),
            tunnel_end(index).get(family),
        ))
        .context("making a VXLAN device")?;
        for peer in peers {
            let (next_hop, mac) = (tunnel_end(peer).get(family), tunnel_end(peer).mac_text());
            node.ip(&format!(
                "neighbour add {next_hop} lladdr {mac} dev {device}
                 route add {} via {next_hop} dev {device} onlink",
                pod_subnet(peer).get(family),
            ))?;
            let underlay = address::of_node(peer).get(family);
            node.run(&format!("bridge fdb add {mac} dev {device} dst {underlay}"))?;
        }
        Ok(())
    }

    fn add_firewall(self, node: &Machine, index: u8, family: Family) -> Result<()> {
        let (cluster, local) = (PODS.get(family), pod_subnet(index).get(family));
        let multicast = family.pick("224.0.0.0/4", "ff00::/8");
        let masquerade = "-j MASQUERADE --random-fully";
        let nat = if self == Self::Vxlan {
            vec![
                "-m mark --mark 0x4000/0x4000 -j RETURN".to_owned(),
                format!("-s {local} -d {cluster} -j RETURN"),
                format!("-s {cluster} -d {local} -j RETURN"),
                format!("! -s {cluster} -d {local} -j RETURN"),
                format!("-s {cluster} ! -d {multicast} {masquerade}"),
                format!("! -s {cluster} -d {cluster} {masquerade}"),
            ]
        } else {
            vec![
                format!("-d {cluster} -j RETURN"),
                format!("-s {cluster} ! -d {multicast} {masquerade}"),
            ]
        };
        let rules = [
            "*filter",
            "-A FORWARD -m conntrack --ctstate INVALID -j DROP",
            "COMMIT",
            "*nat",
            ":CNI-MASQUERADE - [0:0]",
            "-A POSTROUTING -j CNI-MASQUERADE",
            &format!("-A CNI-MASQUERADE {}", nat.join("\n-A CNI-MASQUERADE ")),
            "COMMIT\n",
        ];
        let mut restore = Command::new(format!("{}-restore", family.iptables()));
        node.output(&mut restore, &rules.join("\n")).map(drop)
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Routed => "routed",
            Self::Bridge { netfilter: true } => "bridge_nf_on",
            Self::Bridge { netfilter: false } => "bridge_nf_off",
            Self::Vxlan => "vxlan",
        })
    }
}
