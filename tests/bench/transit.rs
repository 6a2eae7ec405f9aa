//! Transit: a node forwards an outside client's packets to a backend on another node.
//!
//! The router's port to each contender is both ends of the measurement. Frames are put on it as
//! if the client had sent them, and are counted and dropped there when the node sends them back.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use lab::{
    Arrival, Cluster, Family, Frontend, Load, Network, Node, Pod, Probes, Proxy, Service, Source,
    TARGET_PORT,
};

use crate::{
    contender::{Contender, Target},
    rounds::{Sample, Workload},
    sender::Sender,
};

const FLOWS: u16 = 10_000;
const FIRST_PORT: u16 = 20_000;
const FRAME_SIZE: usize = 64;

pub struct Transit {
    lanes: BTreeMap<Contender, Lane>,
    _backend: Pod,
    _cluster: Cluster,
}

/// One contender's wire.
struct Lane {
    sender: Sender,
    probes: Probes,
    expected: Arrival,
}

impl Workload for Transit {
    const DESCRIPTION: &str = "Outside client to a NodePort whose backend is on another node: \
        64-byte UDP frames, 10,000 one-way flows, in and out by one device.";

    const TARGETS: &[Target] = &[
        Target {
            contender: Contender::SluiceTc,
            rivals: &[Contender::Iptables, Contender::Nftables],
            ratio: 1.35,
        },
        Target {
            contender: Contender::SluiceXdp,
            rivals: &[Contender::EmptyXdp],
            ratio: 0.80,
        },
    ];

    fn set_up(contenders: &[Contender]) -> Result<Self> {
        // The first node only holds the backend.
        let mut proxies = vec![Proxy::None];
        proxies.extend(contenders.iter().map(|contender| contender.proxy()));
        let cluster = Cluster::new(Network::Routed, &proxies, Source::ApiServer)?;
        let backend = cluster.add_pod("backend", 0)?;
        let service = Service::new("sink", Family::V4)
            .exposed()
            .backends(&[&backend]);
        cluster.apply(&service)?;
        cluster.settle_in(Family::V4)?;

        let mut lanes = BTreeMap::new();
        for (&contender, index) in contenders.iter().zip(1..) {
            let node_port = service.at(Frontend::NodePort(index));
            if contender != Contender::EmptyXdp {
                cluster.outside_client.reaches(node_port, &backend)?;
            }
            let node = cluster.node(index.into());
            let lane = Lane::new(&cluster, contender, node, node_port.port(), &backend)?;
            lanes.insert(contender, lane);
        }
        Ok(Self {
            lanes,
            _backend: backend,
            _cluster: cluster,
        })
    }

    fn run(&mut self, contender: Contender, duration: Duration) -> Result<Sample> {
        self.lanes
            .get_mut(&contender)
            .expect("every contender has a lane")
            .run(duration)
    }
}

impl Lane {
    fn new(
        cluster: &Cluster,
        contender: Contender,
        node: &Node,
        node_port: u16,
        backend: &Pod,
    ) -> Result<Self> {
        let (router, port) = (&cluster.router, cluster.router.port(node));
        let load = Load {
            client: cluster.outside_client.addresses().v4.octets(),
            node: node.addresses().v4.octets(),
            backend: backend.addresses().v4.octets(),
            backend_port: TARGET_PORT.to_be_bytes(),
        };
        let mut probes = Probes::new(load)?;
        // Contenders that are compared pay for the same receiver.
        match contender {
            Contender::SluiceXdp | Contender::EmptyXdp => probes.count_in_xdp(router, port)?,
            _ => probes.count_in_tc(router, port)?,
        }
        let expected = if contender == Contender::EmptyXdp {
            // Reflected broadcasts would teach the LAN that every machine is behind this port.
            router.ip(&format!("link set {port} nomaster"))?;
            probes.bounce(node, lab::UPLINK)?;
            Arrival::Untranslated
        } else {
            Arrival::Translated
        };

        let frame = |source_port| {
            let headers =
                PacketBuilder::ethernet2(router.addresses().mac(), node.addresses().mac())
                    .ipv4(load.client, load.node, 64)
                    .udp(source_port, node_port);
            let (payload, mut frame) = (vec![0; FRAME_SIZE - headers.size(0)], Vec::new());
            headers.write(&mut frame, &payload).map(|()| frame)
        };
        let frames = (FIRST_PORT..FIRST_PORT + FLOWS)
            .map(frame)
            .collect::<Result<_, _>>()?;
        Ok(Self {
            sender: Sender::new(router, port, frames)?,
            probes,
            expected,
        })
    }

    fn run(&mut self, duration: Duration) -> Result<Sample> {
        let before = self.probes.arrivals(self.expected)?;
        let (start, mut offered) = (Instant::now(), 0);
        while start.elapsed() < duration {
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
        })
    }
}
