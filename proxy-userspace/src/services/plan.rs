//! Decides what the maps should hold for one Service. Pure functions: no kernel, and no clock.

mod backends;
mod failover;
mod frontends;
pub mod locality;
pub mod maglev;
pub mod node_state;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use proxy_common::{
    balance::Algorithm,
    net::{Address, Family, L4Addr, Protocol},
    node::AddressRole,
    service::{
        ClientPolicy, EndpointState, EndpointStatus, Frontend, FrontendKind, ServiceName, Text,
        Traits,
    },
};

pub use self::frontends::refusal;
use self::node_state::NodeState;
use crate::{
    input::Problem,
    model::{
        Name,
        peer::Peers,
        service::{Port, Service},
        slice::Slice,
    },
};

#[derive(Debug, Default)]
pub struct ServicePlan {
    pub ports: Vec<PortPlan>,
    pub addresses: Vec<(IpAddr, AddressRole)>,
    /// What the Service asks for and may not have.
    pub refusals: Vec<Problem>,
}

/// One port of a Service, in one family.
#[derive(Debug, PartialEq)]
pub struct PortPlan {
    pub name: ServiceName,
    /// Their `service` is for the reconciler to fill in.
    pub frontends: Vec<(L4Addr, Frontend)>,
    /// Eligible or not.
    pub endpoints: BTreeMap<L4Addr, EndpointStatus>,
    pub source_ranges: Vec<IpNet>,
    /// In milliseconds, or 0.
    pub affinity: u32,
    pub algorithm: Algorithm,
    pub fails_over: bool,
    /// The nodes that answer for remote endpoints, under direct server return. `None` if that
    /// cannot be told before the Nodes are listed.
    pub homes: Option<BTreeMap<L4Addr, Address>>,
}

impl PortPlan {
    pub fn set(&self, which: EndpointState) -> impl Iterator<Item = L4Addr> {
        let members = self
            .endpoints
            .iter()
            .filter(move |(_, state)| state.contains(which));
        members.map(|(socket, _)| *socket)
    }

    /// In the order of the [set](Self::set).
    pub fn weights(&self, which: EndpointState) -> impl Iterator<Item = u16> {
        let members = self.endpoints.values().filter(move |it| it.contains(which));
        members.map(|it| it.weight)
    }

    pub fn traits(&self) -> Traits {
        let differ = |which| self.weights(which).min() != self.weights(which).max();
        let mut traits = Traits::empty();
        traits.set(
            Traits::WEIGHTED,
            EndpointState::IN_ANY_SET.iter().any(differ),
        );
        traits.set(Traits::FAILS_OVER, self.fails_over);
        traits
    }
}

pub fn service(
    name: &Name,
    service: &Service,
    slices: &[&Slice],
    node: &NodeState,
    peers: Option<&Peers>,
) -> ServicePlan {
    let mut plan = ServicePlan {
        refusals: service.misannotations.clone(),
        ..ServicePlan::default()
    };
    let bad_weights = slices.iter().filter_map(|it| it.misannotation.as_deref());
    plan.refusals.extend(bad_weights.cloned());
    for &cluster_ip in &service.cluster_ips {
        plan.addresses.push((cluster_ip, AddressRole::CLUSTER_IP));
        for port in &service.ports {
            let family = Family::of(cluster_ip);
            let source_ranges = frontends::source_ranges(service, family, node);
            let wanted =
                frontends::wanted(service, port, cluster_ip, !source_ranges.is_empty(), node);
            let frontends = frontends::allowed(wanted, node, &mut plan.refusals);
            let needs = |policy| frontends.iter().any(|(_, it)| it.outside.contains(policy));
            let needs_local_set = needs(ClientPolicy::LOCAL_SET);
            let homes = if needs(ClientPolicy::DIRECT_RETURN) {
                peers.map(|peers| backends::homes(port, family, slices, node, peers))
            } else {
                Some(BTreeMap::new())
            };
            plan.addresses
                .extend(frontends.iter().filter_map(|(socket, frontend)| {
                    let role = match frontend.kind {
                        FrontendKind::LOAD_BALANCER => AddressRole::LOAD_BALANCER,
                        FrontendKind::EXTERNAL_IP => AddressRole::EXTERNAL_IP,
                        _ => return None,
                    };
                    Some((socket.address.ip(), role))
                }));
            plan.ports.push(PortPlan {
                name: port_name(name, port, family),
                frontends,
                endpoints: backends::of_port(port, family, slices, needs_local_set, node),
                source_ranges,
                affinity: service.affinity.unwrap_or(0) * 1000,
                algorithm: service.algorithm.unwrap_or(node.algorithm),
                fails_over: service.failover.unwrap_or(node.failover)
                    && port.protocol != Protocol::SCTP,
                homes,
            });
        }
    }
    plan
}

fn port_name(service: &Name, port: &Port, family: Family) -> ServiceName {
    ServiceName {
        namespace: Text::new(&service.namespace),
        name: Text::new(&service.name),
        port_name: Text::new(&port.name),
        protocol: port.protocol,
        ip_version: family as u8,
    }
}
