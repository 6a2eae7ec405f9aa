//! Keeps track of the Services that have a `Local` traffic policy. A sync looks only at those that
//! have changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use proxy_common::{net::Family, node::AddressRole};

use crate::{
    agent::health::node_ports::{Check, Checks},
    k8s::events::Subject,
    model::{
        Name,
        cluster::Cluster,
        service::{Policy, Service},
    },
    services::plan::{locality, locality::Locality, node_state::NodeState},
};

#[derive(Default)]
pub struct LocalServices(BTreeMap<Name, (Service, Vec<Locality>)>);

impl LocalServices {
    pub fn update(&mut self, name: &Name, cluster: &Cluster, node: &NodeState) {
        self.0.remove(name);
        if let Some(service) = cluster.service(name) {
            let localities = locality::of(service, &cluster.slices_of(name), node);
            if !localities.is_empty() {
                self.0.insert(name.clone(), (service.clone(), localities));
            }
        }
    }

    /// A health-check port is open wherever NodePorts are, but not on other Services' addresses,
    /// where it would take a socket of its own.
    pub fn checks(&self, node: &NodeState) -> Checks {
        let of_services: BTreeSet<_> = (self.0.values())
            .flat_map(|(service, _)| &service.load_balancer_ips)
            .collect();
        let (of_services, of_node): (BTreeSet<_>, _) = check_addresses(node)
            .into_iter()
            .partition(|ip| of_services.contains(ip) && !node.ips.contains(ip));
        let mut checks = Checks::new();
        for (name, service, locality) in self.all() {
            let Some(port) = service.health_check_port else {
                continue;
            };
            let own = (service.load_balancer_ips.iter()).filter(|ip| of_services.contains(ip));
            for &ip in of_node.iter().chain(own) {
                if locality.family.has(ip) {
                    checks
                        .entry(SocketAddr::new(ip, port))
                        .or_insert_with(|| Check {
                            service: Subject {
                                name: name.clone(),
                                uid: service.uid.clone(),
                            },
                            local_endpoints: locality.ready_here,
                        });
                }
            }
        }
        checks
    }

    pub fn health_check_ports(&self) -> BTreeSet<u16> {
        self.0
            .values()
            .filter_map(|(service, _)| service.health_check_port)
            .collect()
    }

    /// How many Service ports drop traffic here for want of a local endpoint, under one policy.
    pub fn ports_elsewhere(&self, family: Family, policy: fn(&Service) -> Policy) -> usize {
        self.all()
            .filter(|(_, service, locality)| {
                policy(service) == Policy::Local && locality.family == family
            })
            .map(|(_, _, locality)| locality.ports_elsewhere)
            .sum()
    }

    fn all(&self) -> impl Iterator<Item = (&Name, &Service, &Locality)> {
        self.0.iter().flat_map(|(name, (service, localities))| {
            localities
                .iter()
                .map(move |locality| (name, service, locality))
        })
    }
}

/// Some balancers probe an address that is only a local route, which takes the wildcard address.
fn check_addresses(node: &NodeState) -> BTreeSet<IpAddr> {
    let has_node_ports = AddressRole::NODE_PORTS | AddressRole::HOST_NODE_PORTS;
    let address = |&(ip, role): &(IpAddr, AddressRole)| match Family::of(ip) {
        family if !node.unnarrowed.contains(&family) => {
            role.intersects(has_node_ports).then_some(ip)
        }
        Family::V4 => Some(Ipv4Addr::UNSPECIFIED.into()),
        Family::V6 => Some(Ipv6Addr::UNSPECIFIED.into()),
    };
    node.addresses.iter().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::node::Node, services::plan::node_state::Rules};

    #[test]
    fn health_checks_take_the_wildcard_address_unless_their_family_is_narrowed() {
        let ips = |list: &str| list.split(' ').map(|ip| ip.parse().unwrap()).collect();
        let both = "10.0.0.1 192.0.2.1 fd00::1";
        for (local, ranges, expected) in [
            (both, "", "0.0.0.0 ::"),
            (both, "10.0.0.0/8", "10.0.0.1 ::"),
            (both, "10.0.0.0/8 0.0.0.0/0 fd00::/8", "0.0.0.0 fd00::1"),
            ("10.0.0.1", "", "0.0.0.0"),
        ] {
            let mut rules = Rules::default();
            let parsed = ranges
                .split_whitespace()
                .map(|range| range.parse().unwrap());
            rules.node_port_addresses.ranges = parsed.collect();
            let node = NodeState::new(&rules, &Node::default(), Vec::new(), &ips(local));
            assert_eq!(check_addresses(&node), ips(expected), "{ranges}");
        }
    }
}
