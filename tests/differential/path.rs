//! Who dials what.

use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use lab::{
    Family, Protocol,
    address::{self, Addresses, CLUSTER_IPS, EXTERNAL_IPS, LOAD_BALANCER_IPS},
};

use crate::{manifests::Manifests, world};

/// No case has this port.
const UNKNOWN_PORT: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Client {
    Pod,
    Host,
    Outside,
    /// A pod of the other node.
    FarPod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Door {
    ClusterIp,
    LoadBalancer,
    ExternalIp,
    NodePort,
    SecondNodePort,
    LoopbackNodePort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub client: Client,
    pub door: Door,
    pub protocol: Protocol,
    pub to: SocketAddr,
}

impl Client {
    pub const ALL: [Self; 4] = [Self::Pod, Self::Host, Self::Outside, Self::FarPod];

    fn doors(self) -> &'static [Door] {
        use Door::{
            ClusterIp, ExternalIp, LoadBalancer, LoopbackNodePort, NodePort, SecondNodePort,
        };
        match self {
            Self::Pod | Self::Outside => &[ClusterIp, LoadBalancer, ExternalIp, NodePort],
            Self::Host => &[
                ClusterIp,
                LoadBalancer,
                ExternalIp,
                NodePort,
                SecondNodePort,
                LoopbackNodePort,
            ],
            Self::FarPod => &[SecondNodePort],
        }
    }
}

impl Door {
    pub fn is_node_port(self) -> bool {
        matches!(
            self,
            Self::NodePort | Self::SecondNodePort | Self::LoopbackNodePort
        )
    }

    fn addresses(self, serial: u16) -> Addresses {
        match self {
            Self::ClusterIp => CLUSTER_IPS.host(serial),
            Self::LoadBalancer => LOAD_BALANCER_IPS.host(serial),
            Self::ExternalIp => EXTERNAL_IPS.host(serial),
            Self::NodePort => address::of_node(0),
            Self::SecondNodePort => world::second_address(),
            Self::LoopbackNodePort => Addresses {
                v4: Ipv4Addr::LOCALHOST,
                v6: Ipv6Addr::LOCALHOST,
            },
        }
    }
}

/// To every frontend that the Service could have with the ports of any of `steps`, since what is
/// not served must be alike too.
pub fn all(steps: &[Manifests]) -> Vec<Path> {
    let ports = steps.iter().flat_map(|step| &step.ports);
    let ports = ports.map(|port| (port.protocol, port.number, Some(port.on_nodes)));
    let unknown = (steps[0].ports[0].protocol, UNKNOWN_PORT, None);
    let mut paths = Vec::new();
    for (protocol, number, node_port) in ports.chain([unknown]) {
        for client in Client::ALL {
            for &door in client.doors() {
                let port = if door.is_node_port() {
                    node_port
                } else {
                    Some(number)
                };
                let Some(port) = port else { continue };
                for family in Family::BOTH {
                    let to = SocketAddr::new(door.addresses(steps[0].serial).get(family), port);
                    let path = Path {
                        client,
                        door,
                        protocol,
                        to,
                    };
                    if !paths.contains(&path) {
                        paths.push(path);
                    }
                }
            }
        }
    }
    paths
}

impl Path {
    /// Whether some backends may answer the client directly, past the translation, so that the
    /// client meets silence or an answer as the choice of backend falls.
    pub fn may_be_one_way(&self) -> bool {
        matches!(
            (self.client, self.door),
            (Client::FarPod, _) | (Client::Outside, Door::ClusterIp)
        )
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            client,
            door,
            protocol,
            to,
        } = self;
        write!(f, "{client:?} → {door:?} {protocol} {to}")
    }
}
