//! Decides which programs go on a device, and what they are told about it.

use std::net::IpAddr;

use proxy_common::{
    net::Address,
    node::{Device, DeviceRole},
};
use rtnetlink::packet_route::link::{InfoKind, LinkLayerType as Layer};

use super::{
    Options,
    links::{Link, Network},
};
use crate::{kernel::programs, plan::surroundings::PodDetection};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub ingress: Option<&'static str>,
    pub egress: Option<&'static str>,
    pub xdp: Xdp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Xdp {
    NotAsked,
    Wanted,
    Pointless(&'static str),
}

impl Placement {
    /// Each packet is to meet one ingress program before netfilter, and one egress program after.
    pub fn of(network: &Network, link: &Link, options: &Options) -> Self {
        let master = link
            .master
            .and_then(|index| network.links.get(&index)?.kind.as_ref());
        let (ingress, egress) = match (link.layer, link.kind.as_ref(), master) {
            (Layer::Loopback, ..) => (Some(programs::LOOPBACK), Some(programs::EGRESS)),
            // Packets pass these in the middle of their way through some other device.
            (_, Some(InfoKind::Ifb | InfoKind::Vrf), _) => (None, None),
            // Bridge netfilter runs between a port and its bridge.
            (_, _, Some(InfoKind::Bridge)) => (Some(programs::INGRESS), None),
            (_, Some(InfoKind::Bridge), _) => (None, Some(programs::EGRESS)),
            // A bond or a switch stands in for its members.
            (_, _, Some(master)) if *master != InfoKind::Vrf => (None, None),
            (Layer::Ether, ..) => (Some(programs::INGRESS), Some(programs::EGRESS)),
            (
                Layer::None
                | Layer::Tunnel
                | Layer::Tunnel6
                | Layer::Sit
                | Layer::Ipgre
                | Layer::Ip6gre
                | Layer::Ppp
                | Layer::Rawip,
                ..,
            ) => (Some(programs::INGRESS_L3), Some(programs::EGRESS_L3)),
            _ => (None, None),
        };
        let xdp = if !options.xdp.contains(&link.name) {
            Xdp::NotAsked
        } else if !options.has_fast_path {
            Xdp::Pointless("the fast path is off")
        } else if (ingress, egress) != (Some(programs::INGRESS), Some(programs::EGRESS)) {
            Xdp::Pointless("it is not an Ethernet device that the node routes by")
        } else {
            Xdp::Wanted
        };
        Self {
            ingress,
            egress,
            xdp,
        }
    }
}

pub fn device(network: &Network, index: u32, link: &Link, pod_detection: &PodDetection) -> Device {
    let bridge = link
        .master
        .and_then(|index| Some((index, network.links.get(&index)?)));
    let bridge = bridge.filter(|(_, master)| master.kind == Some(InfoKind::Bridge));
    let (routed_as, routed) = bridge.unwrap_or((index, link));
    let faces_pods = match pod_detection {
        PodDetection::BridgeInterface(name) => routed.name == *name,
        PodDetection::InterfaceNamePrefix(prefix) => routed.name.starts_with(prefix),
        PodDetection::ClusterCidr | PodDetection::NodeCidr => false,
    };
    let mut role = DeviceRole::empty();
    role.set(DeviceRole::BRIDGE_PORT, bridge.is_some());
    role.set(DeviceRole::FACES_PODS, faces_pods);
    Device {
        ipv4: source(network, routed, IpAddr::is_ipv4),
        ipv6: source(network, routed, IpAddr::is_ipv6),
        routed_as,
        mac: bytemuck::cast(routed.mac),
        role,
        padding: [0; 5],
    }
}

/// The device's first address. Where it has none, as a routed pod's veth, the first of any device.
/// Those on the loopback device come last, since they tend to be shared among nodes.
fn source(network: &Network, link: &Link, in_family: fn(&IpAddr) -> bool) -> Address {
    let is_loopback = |link: &&Link| link.layer == Layer::Loopback;
    let real = std::iter::once(link)
        .chain(network.own_links())
        .filter(|link| !is_loopback(link));
    let addresses = real
        .chain(network.own_links().filter(is_loopback))
        .flat_map(|link| &link.addresses);
    let mut sources = addresses
        .filter(|address| address.is_source)
        .map(|address| address.ip);
    sources
        .find(in_family)
        .map(Address::from)
        .unwrap_or_default()
}
