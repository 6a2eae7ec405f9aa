//! Transit: a node forwards an outside client's packets to a backend on another node.
//!
//! The router's port to each node is both ends of the measurement. Frames are put on it as if the
//! client had sent them, and are counted and dropped there when the node sends them back.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use etherparse::PacketBuilder;
use lab::{
    Arrival, Cluster, Family, Frontend, Load, Network, Node, Probes, Protocol, Proxy, Service,
    Source, TARGET_PORT, eventually,
};

use crate::{
    Referee,
    race::{
        ALL, ALL_XDP, DEFAULT, DEFAULT_XDP, KUBE_PROXY, Lane, OFF, Race, Sample, Target, name_of,
    },
    sender::Sender,
    statistics,
};

const FLOWS: u32 = 10_000;
const FRAME_SIZE: usize = 64;
const WRAPPER_PORT: u16 = 20942;
const EMPTY_XDP: &str = "empty XDP program";
const DIRECT_XDP: &str = "direct return, XDP";

pub fn run(referee: &mut Referee) -> Result<()> {
    const TRANSLATORS: [Proxy; 7] = [
        Proxy::IPTABLES,
        Proxy::NFTABLES,
        Proxy::SLUICE_OFF,
        Proxy::SLUICE,
        Proxy::SLUICE_ALL,
        Proxy::SLUICE_WITH_XDP,
        Proxy::SLUICE_XDP,
    ];
    // The first node only holds the backend.
    let proxies = [
        &[Proxy::SLUICE][..],
        &TRANSLATORS,
        &[Proxy::SLUICE_WITH_XDP, Proxy::None],
    ]
    .concat();
    let cluster = Cluster::new(Network::Routed, &proxies, Source::ApiServer)?;
    let [home, translators @ .., relay, bouncer] = &cluster.nodes[..] else {
        bail!("nodes are missing");
    };
    let backend = cluster.add_pod("backend", 0)?;
    let service = Service::new("sink", Family::V4)
        .exposed()
        .backends(&[&backend]);
    let service = service.annotated("sluice/forwarding", "dsr");
    cluster.apply(&service)?;
    cluster.settle_in(Family::V4)?;

    let mut wires = Vec::new();
    for (node, index) in translators.iter().zip(1..) {
        let node_port = service.at(Frontend::NodePort(index));
        cluster.outside_client.reaches(node_port, &backend)?;
        let onward = (backend.addresses().v4, TARGET_PORT);
        let wire = Wire::new(&cluster, node, node_port, onward, FLOWS)?;
        wires.push((name_of(node.agent.proxy()), wire));
    }
    let (balanced, client) = (service.at(Frontend::LoadBalancer), &cluster.outside_client);
    let route = format!(
        "route add {} via {}",
        balanced.ip(),
        relay.address(Family::V4)
    );
    cluster.router.ip(&route)?;
    eventually("the backend answers directly", || {
        let peer = client.glance(Protocol::Udp, balanced)?.answer()?.peer;
        ensure!(peer.ip() == client.address(Family::V4), "it saw {peer}");
        Ok(())
    })?;
    let onward = (home.addresses().v4, WRAPPER_PORT);
    wires.push((
        DIRECT_XDP,
        Wire::new(&cluster, relay, balanced, onward, FLOWS)?,
    ));
    wires.push((
        EMPTY_XDP,
        Wire::new(&cluster, bouncer, balanced, onward, FLOWS)?,
    ));

    referee.run(Race {
        title: "Transit, 64-byte UDP",
        lanes: lanes(&mut wires),
        targets: vec![
            Target::reported(DEFAULT, KUBE_PROXY),
            Target::new(ALL, KUBE_PROXY, 1.35),
            Target::reported(OFF, KUBE_PROXY),
            Target::reported(DEFAULT_XDP, KUBE_PROXY),
            Target::new(DEFAULT, &[ALL], 0.95),
            Target::new(DEFAULT_XDP, &[ALL_XDP], 0.95),
            Target::new(ALL_XDP, &[EMPTY_XDP], 0.80),
            Target::new(DIRECT_XDP, &[DEFAULT_XDP], 1.0),
        ],
    })?;

    if referee.wants(statistics::TITLE) {
        let loads = cluster.nodes[1..].iter().zip(lanes(&mut wires));
        let loads = loads.filter(|(node, _)| matches!(node.agent.proxy(), Proxy::Sluice { .. }));
        statistics::print(loads.collect())?;
    }
    Ok(())
}

fn lanes<'a>(wires: &'a mut [(&'static str, Wire)]) -> Vec<Lane<'a>> {
    let lanes = wires
        .iter_mut()
        .map(|(name, wire)| Lane::new(name, |turn| wire.run(turn)));
    lanes.collect()
}

/// The router's wire to one node.
pub struct Wire {
    sender: Sender,
    probes: Probes,
    expected: Arrival,
}

impl Wire {
    /// For one-way flows to `frontend`, which the node is to send `onward`. A node with no proxy
    /// sends them straight back, which is the limit for any forwarder.
    pub fn new(
        cluster: &Cluster,
        node: &Node,
        frontend: SocketAddr,
        onward: (Ipv4Addr, u16),
        flows: u32,
    ) -> Result<Self> {
        const FIRST_PORT: u16 = 10_000;
        const PORTS: u32 = 50_000;
        let SocketAddr::V4(frontend) = frontend else {
            bail!("the probes read only IPv4");
        };
        let (router, port) = (&cluster.router, cluster.router.port(node));
        let client = cluster.outside_client.addresses().v4;
        let mut probes = Probes::new(Load {
            client: client.octets(),
            node: node.addresses().v4.octets(),
            backend: onward.0.octets(),
            backend_port: onward.1.to_be_bytes(),
        })?;
        // Lanes that are compared pay for the same receiver.
        match node.agent.proxy() {
            Proxy::None | Proxy::Sluice { xdp: true, .. } => probes.count_in_xdp(router, port)?,
            _ => probes.count_in_tc(router, port)?,
        }
        let expected = if node.agent.proxy() == Proxy::None {
            // Reflected broadcasts would teach the LAN that every machine is behind this port.
            router.ip(&format!("link set {port} nomaster"))?;
            probes.bounce(node, lab::UPLINK)?;
            Arrival::Untranslated
        } else {
            Arrival::Translated
        };

        let frame = |flow: u32| {
            let source = Ipv4Addr::from_bits(client.to_bits() + flow / PORTS);
            let headers =
                PacketBuilder::ethernet2(router.addresses().mac(), node.addresses().mac())
                    .ipv4(source.octets(), frontend.ip().octets(), 64)
                    .udp(FIRST_PORT + u16::try_from(flow % PORTS)?, frontend.port());
            let (payload, mut frame) = (vec![0; FRAME_SIZE - headers.size(0)], Vec::new());
            headers.write(&mut frame, &payload)?;
            Ok(frame)
        };
        let frames = (0..flows).map(frame).collect::<Result<_>>()?;
        Ok(Self {
            sender: Sender::new(router, port, frames)?,
            probes,
            expected,
        })
    }

    pub fn run(&mut self, turn: Duration) -> Result<Sample> {
        let before = self.probes.arrivals(self.expected)?;
        let (start, mut offered) = (Instant::now(), 0);
        while start.elapsed() < turn {
            offered += self.sender.send_batch()?;
        }
        let completed = (self.probes.arrivals(self.expected)? - before).try_into()?;
        let elapsed = start.elapsed();

        if self.expected == Arrival::Translated {
            let strays = self.probes.arrivals(Arrival::Untranslated)?;
            ensure!(strays == 0, "{strays} frames came back untranslated");
        }
        ensure!(completed > 0, "none of {offered} frames came back");
        Ok(Sample {
            offered,
            completed,
            elapsed,
            p99: None,
        })
    }
}
