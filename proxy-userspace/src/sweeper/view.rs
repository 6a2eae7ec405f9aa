//! Which UDP entries of conntrack are stale, and where to look for them. This module does no I/O.

use std::{
    cmp,
    collections::{BTreeSet, HashMap, HashSet},
};

use proxy_common::{
    net::{Address, Family, L4Addr},
    service::EndpointState,
};

use crate::{
    bpf::lookup::as_node_port,
    linux::conntrack::{Entry, Suspect},
    model::route::RouteChange,
};

/// The kernel walks its whole table for each dump, so beyond this one dump of all is quicker.
const MOST_SUSPECTS: usize = 3;

/// All that UDP entries depend on, and what has changed since the last sweep.
#[derive(Debug, Default)]
pub struct View {
    /// With the backends that may keep their flows, in order.
    frontends: HashMap<L4Addr, Box<[L4Addr]>>,
    node_port_addresses: HashSet<Address>,
    /// The frontends, and the addresses with NodePorts, that have gone since the last sweep.
    deleted: HashSet<L4Addr>,
    lost_addresses: HashSet<Address>,
    suspects: BTreeSet<Suspect>,
    suspects_all: bool,
    /// `None` until the kernel has shown it.
    pub filters_by_ipv6_address: Option<bool>,
}

impl View {
    /// For an agent that starts where these were served.
    pub fn after(frontends: HashSet<L4Addr>, node_port_addresses: HashSet<Address>) -> Self {
        Self {
            deleted: frontends,
            lost_addresses: node_port_addresses,
            suspects_all: true,
            ..Self::default()
        }
    }

    pub fn change(&mut self, routes: &[RouteChange], node_port_addresses: HashSet<Address>) {
        self.suspects_all |= self.node_port_addresses != node_port_addresses;
        self.lost_addresses
            .extend(self.node_port_addresses.difference(&node_port_addresses));
        self.node_port_addresses = node_port_addresses;
        for (frontend, route) in routes {
            let old = self.frontends.remove(frontend);
            let Some(route) = route else {
                self.deleted.insert(*frontend);
                self.suspects.insert(Suspect::Frontend(*frontend));
                continue;
            };
            let serving: Box<[_]> = route
                .port
                .with(EndpointState::SERVING | EndpointState::READY)
                .copied()
                .collect();
            match old {
                None => _ = self.suspects.insert(Suspect::Frontend(*frontend)),
                Some(old) => {
                    let departed = old
                        .iter()
                        .filter(|backend| serving.binary_search(backend).is_err());
                    self.suspects
                        .extend(departed.copied().map(Suspect::Backend));
                }
            }
            self.frontends.insert(*frontend, serving);
        }
    }

    /// For when packets have passed other rules than the table's, or none.
    pub fn suspect_all(&mut self) {
        self.suspects_all = true;
    }

    pub fn suspects_all(&self) -> bool {
        self.suspects_all
    }

    /// What to dump of one family. `None` stands for all UDP entries.
    pub fn dumps(&self, family: Family) -> Vec<Option<Suspect>> {
        let is_of_family = |socket: &L4Addr| family.has(socket.address.ip());
        let widened = |widen: fn(L4Addr) -> L4Addr| -> BTreeSet<_> {
            let of_family = self.suspects.iter().filter_map(|suspect| match *suspect {
                Suspect::Frontend(it) => is_of_family(&it).then(|| Suspect::Frontend(widen(it))),
                Suspect::Backend(it) => is_of_family(&it).then(|| Suspect::Backend(widen(it))),
            });
            of_family.collect()
        };
        // A pod that goes takes all its ports along, and a Service's pods share theirs.
        let by_port = widened(|it| as_node_port(&it));
        let choices = if family == Family::V4 || self.filters_by_ipv6_address == Some(true) {
            let by_address = widened(|it| L4Addr::new(it.address, 0, it.protocol));
            let fewer = cmp::min_by_key(widened(|it| it), by_address, BTreeSet::len);
            vec![fewer, by_port]
        } else {
            vec![by_port]
        };
        let needs_all =
            self.suspects_all && self.frontends.keys().chain(&self.deleted).any(is_of_family);
        match choices.into_iter().find(|it| it.len() <= MOST_SUSPECTS) {
            Some(suspects) if !needs_all => suspects.into_iter().map(Some).collect(),
            _ => vec![None],
        }
    }

    /// The frontends that have gone since the last sweep, and not come back.
    pub fn gone(&self) -> impl Iterator<Item = &L4Addr> {
        (self.deleted.iter()).filter(|frontend| !self.frontends.contains_key(frontend))
    }

    /// Forgets what has changed.
    pub fn mark_swept(&mut self) {
        (
            self.deleted,
            self.lost_addresses,
            self.suspects,
            self.suspects_all,
        ) = Default::default();
    }

    pub fn is_stale(&self, entry: &Entry) -> bool {
        let (destination, node_port) = (entry.original.to(), as_node_port(&entry.original.to()));
        let has_node_ports = self.node_port_addresses.contains(&destination.address);
        let serving = self
            .frontends
            .get(&destination)
            .or_else(|| self.frontends.get(&node_port).filter(|_| has_node_ports));
        if let Some(serving) = serving {
            // One that is not translated at all is from before its frontend.
            return serving.binary_search(&entry.reply.from()).is_err();
        }
        let was_node_port = (has_node_ports || self.lost_addresses.contains(&destination.address))
            && (self.deleted.contains(&node_port) || self.frontends.contains_key(&node_port));
        entry.is_redirected() && (was_node_port || self.deleted.contains(&destination))
    }
}

#[cfg(test)]
mod tests {
    use std::{net::SocketAddr, sync::Arc};

    use proxy_common::net::{Protocol, Tuple};

    use super::*;
    use crate::{
        linux::conntrack::Stage,
        model::route::{Route, ServicePort},
    };

    const POD: &str = "10.244.0.2:5000";
    const VIP: &str = "10.96.0.10:53";
    const FRONTENDS: [&str; 2] = [VIP, "0.0.0.0:30053"];
    const NODE_PORT: &str = "192.168.0.1:30053";
    const A: &str = "10.244.1.2:53";
    const B: &str = "10.244.1.3:53";

    fn socket(text: &str) -> L4Addr {
        let parsed: SocketAddr = text.parse().unwrap();
        L4Addr::new(parsed.ip().into(), parsed.port(), Protocol::UDP)
    }

    /// A view that has been swept with both backends, and has then changed to these.
    fn changed_to(backends: Option<&[&str]>) -> View {
        let mut view = View::default();
        for backends in [Some(&[A, B][..]), backends] {
            view.mark_swept();
            let route = backends.map(|backends| {
                let endpoints = backends
                    .iter()
                    .map(|it| (socket(it), EndpointState::SERVING.into()))
                    .collect();
                Route {
                    frontend: bytemuck::Zeroable::zeroed(),
                    port: Arc::new(ServicePort {
                        endpoints,
                        ..ServicePort::default()
                    }),
                }
            });
            view.change(
                &FRONTENDS.map(|it| (socket(it), route.clone())),
                [socket(NODE_PORT).address].into(),
            );
        }
        view
    }

    fn is_stale(view: &View, destination: &str, reached: &str) -> bool {
        view.is_stale(&Entry {
            original: Tuple::new(socket(POD), socket(destination)),
            reply: Tuple::new(socket(reached), socket(POD)),
            stage: Stage::Open,
            timeout: 30,
            mark: 0,
            zone: 0,
            id: 0,
            is_answered: true,
            is_assured: false,
            needs_every_packet: false,
            client_awaits_acknowledgment: false,
        })
    }

    #[test]
    fn ipv6_is_dumped_by_address_only_where_the_kernel_can() {
        let backend = |port| Suspect::Backend(socket(&format!("[fd00::1]:{port}")));
        let dumps = |filters_by_ipv6_address| {
            let suspects = (1..=10).map(backend).collect();
            View {
                suspects,
                filters_by_ipv6_address,
                ..View::default()
            }
            .dumps(Family::V6)
        };
        assert_eq!(
            [None, Some(false), Some(true)].map(dumps),
            [[None], [None], [Some(backend(0))]]
        );
    }

    #[test]
    fn only_entries_that_lead_astray_are_stale() {
        let view = changed_to(Some(&[B]));
        assert_eq!(view.dumps(Family::V4), [Some(Suspect::Backend(socket(A)))]);
        assert_eq!(view.dumps(Family::V6), []);
        for (destination, reached, expected) in [
            (VIP, B, false),
            (VIP, A, true),
            (VIP, "10.244.1.3:54", true),
            (NODE_PORT, A, true),
            (VIP, VIP, true),
            (NODE_PORT, NODE_PORT, true),
            (A, A, false),
            ("198.51.100.1:30053", "198.51.100.1:30053", false),
            ("198.51.100.1:30053", A, false),
            ("192.168.0.1:53", A, false),
        ] {
            assert_eq!(
                is_stale(&view, destination, reached),
                expected,
                "{destination} {reached}"
            );
        }
    }

    #[test]
    fn many_suspects_share_a_dump_by_their_address_or_their_port() {
        let dumps = |family, suspect: fn(u16) -> String| {
            let suspects = (1..=5).map(|n| Suspect::Backend(socket(&suspect(n))));
            let view = View {
                suspects: suspects.collect(),
                ..View::default()
            };
            view.dumps(family)
        };
        let only = |text| [Some(Suspect::Backend(socket(text)))];
        assert_eq!(
            dumps(Family::V4, |n| format!("10.0.0.1:{n}")),
            only("10.0.0.1:0")
        );
        assert_eq!(
            dumps(Family::V4, |n| format!("10.0.0.{n}:53")),
            only("0.0.0.0:53")
        );
        assert_eq!(
            dumps(Family::V6, |n| format!("[fd00::{n}]:53")),
            only("[::]:53")
        );
        assert_eq!(dumps(Family::V4, |n| format!("10.0.0.{n}:{n}")), [None]);
    }

    #[test]
    fn a_deleted_frontend_loses_its_translations_and_nothing_else() {
        let mut view = changed_to(None);
        assert!(is_stale(&view, VIP, A) && is_stale(&view, NODE_PORT, A));
        // A node-local cache may have taken the address over.
        assert!(!is_stale(&view, VIP, VIP));
        view.mark_swept();
        assert!(!is_stale(&view, VIP, A));
    }
}
