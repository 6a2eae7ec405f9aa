//! What the table should hold, and which part of that a change concerns. This module does no I/O.

mod needs;

use std::{
    collections::{HashMap, hash_map::Entry},
    mem,
    net::IpAddr,
};

use foldhash::fast::RandomState;
use ipnet::IpNet;
use proxy_common::{
    net::{Address, Family, L4Addr},
    node::AddressRole,
};

use self::needs::Needs;
pub(super) use self::needs::{Map, Need};
use super::{base, frontend, iptables::InPlace, names::Addresses};
use crate::{
    linux::nftables::{Chain, Contents, Field, Rule, Set},
    model::{
        node::PodDetection,
        route::{Route, RouteChange},
    },
};

/// All that the table depends on besides the routes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub masquerade_mark: u32,
    pub pod_detection: PodDetection,
    /// Sources in these ranges count as pods.
    pub pod_sources: Vec<IpNet>,
    pub addresses: Vec<(IpAddr, AddressRole)>,
    /// The Node's own.
    pub primary_addresses: Vec<IpAddr>,
    /// Whether other nodes would take relayed packets from this one.
    pub has_peers: bool,
    /// As they do under `--fast-path=policy` and `all`.
    pub programs_open_flows: bool,
    /// Where Sluice's rules stand in iptables' nat tables.
    pub in_iptables: InPlace,
}

impl Node {
    /// Is on a packet between the table's two NAT chains. It was kube-proxy's mark for dropping.
    pub fn service_mark(&self) -> u32 {
        const USUAL: u32 = 1 << 15;
        if self.masquerade_mark == USUAL {
            USUAL >> 1
        } else {
            USUAL
        }
    }

    /// If not, every frontend's chain may differ.
    pub(super) fn has_same_clients(&self, other: &Self) -> bool {
        (self.masquerade_mark, &self.pod_detection, &self.pod_sources)
            == (
                other.masquerade_mark,
                &other.pod_detection,
                &other.pod_sources,
            )
    }

    /// The starts of rules, one of which matches each pod's packets.
    pub(super) fn pod_matches(&self, family: Family) -> Vec<Rule> {
        let by_device = |name: &[u8]| vec![Rule::of(family).is(Field::InputDeviceName, name)];
        match &self.pod_detection {
            PodDetection::BridgeInterface(name) => {
                let padded: Vec<_> = name.bytes().chain([0; 16]).take(16).collect();
                by_device(&padded)
            }
            PodDetection::InterfaceNamePrefix(prefix) => {
                by_device(&prefix.as_bytes()[..prefix.len().min(16)])
            }
            PodDetection::ClusterCidr | PodDetection::NodeCidr => {
                let ranges = self
                    .pod_sources
                    .iter()
                    .filter(|range| family.has(range.addr()));
                ranges
                    .map(|&range| Rule::of(family).is_within(Field::Source, range))
                    .collect()
            }
        }
    }
}

/// What several frontends may need. It is in the table for as long as any does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shared {
    /// A chain or a set, whose name says all about it.
    Named(String),
    Address(Addresses, Address),
    /// The rule that clears the programs' hints.
    Hints,
    /// The rules for direct server return.
    DirectReturn,
    /// The rules that sample flows for failover.
    Failover,
}

#[derive(Default)]
pub struct Layout {
    pub node: Node,
    routes: HashMap<L4Addr, Route, RandomState>,
    users: HashMap<Shared, u32, RandomState>,
}

impl Layout {
    /// Takes the changes in, for a caller that goes on to ask for the [whole](Self::whole).
    pub fn replace(&mut self, routes: &[RouteChange], node: Node) {
        self.node = node;
        for (socket, route) in routes {
            match route {
                Some(route) => self.routes.insert(*socket, route.clone()),
                None => self.routes.remove(socket),
            };
        }
    }

    pub(super) fn route(&self, socket: &L4Addr) -> Option<&Route> {
        self.routes.get(socket)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.users.contains_key(&Shared::Named(name.to_owned()))
    }

    pub(super) fn routes(&self) -> Vec<RouteChange> {
        let all = self.routes.iter();
        all.map(|(socket, it)| (*socket, Some(it.clone())))
            .collect()
    }

    pub fn whole(&mut self) -> Contents {
        self.users.clear();
        let mut contents = Contents::default();
        let mut part = Part::new(&mut contents, &mut self.users, true);
        for (socket, route) in &self.routes {
            let needs = part.lay_out(socket, Some(route), &self.node);
            needs.add_beyond(&Needs::default(), socket, &mut part);
        }
        base::lay_out(&self.node, self.features(), &mut contents);
        contents
    }

    /// Returns the part of the table that the changes concern, as it was and as it is to be. Each
    /// frontend may be among them once.
    pub fn change(&mut self, routes: &[RouteChange], node: Node) -> [Contents; 2] {
        let former = (self.node.clone(), self.features());
        let [mut before, mut after] = [Contents::default(), Contents::default()];
        for (socket, new) in routes {
            let (old, new, users) = (self.routes.get(socket), new.as_ref(), &mut self.users);
            if old != new {
                let had = Part::new(&mut before, users, false).lay_out(socket, old, &former.0);
                let has = Part::new(&mut after, users, true).lay_out(socket, new, &node);
                had.add_beyond(&has, socket, &mut Part::new(&mut before, users, false));
                has.add_beyond(&had, socket, &mut Part::new(&mut after, users, true));
            }
        }
        self.replace(routes, node);
        if (&former.0, former.1) != (&self.node, self.features()) {
            base::lay_out(&former.0, former.1, &mut before);
            base::lay_out(&self.node, self.features(), &mut after);
        }
        [before, after]
    }

    fn features(&self) -> base::Features {
        base::Features {
            hints: self.users.contains_key(&Shared::Hints),
            direct_return: self.users.contains_key(&Shared::DirectReturn),
            failover: self.users.contains_key(&Shared::Failover),
        }
    }
}

/// Gathers what some frontends bring to the table, or take with them. Of what is shared, that is
/// only what they are the first to need, or the last.
pub(super) struct Part<'a> {
    pub contents: &'a mut Contents,
    /// Of the frontend that is being laid out.
    pub needs: Vec<Need>,
    users: &'a mut HashMap<Shared, u32, RandomState>,
    is_arriving: bool,
}

impl<'a> Part<'a> {
    fn new(
        contents: &'a mut Contents,
        users: &'a mut HashMap<Shared, u32, RandomState>,
        is_arriving: bool,
    ) -> Self {
        Self {
            contents,
            needs: Vec::new(),
            users,
            is_arriving,
        }
    }

    /// Adds all but the needs.
    fn lay_out(&mut self, socket: &L4Addr, route: Option<&Route>, node: &Node) -> Needs {
        if let Some(route) = route {
            frontend::lay_out(socket, route, node, self);
        }
        Needs::new(mem::take(&mut self.needs))
    }

    /// Returns whether this use is the only one.
    pub fn share(&mut self, shared: Shared) -> bool {
        match self.users.entry(shared) {
            Entry::Vacant(_) if !self.is_arriving => false,
            Entry::Vacant(place) => *place.insert(1) == 1,
            Entry::Occupied(users) if !self.is_arriving && *users.get() == 1 => users.remove() == 1,
            Entry::Occupied(mut users) => {
                *users.get_mut() =
                    users
                        .get()
                        .saturating_add_signed(if self.is_arriving { 1 } else { -1 });
                false
            }
        }
    }

    pub fn chain(&mut self, name: &str, rules: impl FnOnce() -> Vec<Rule>) {
        if self.share(Shared::Named(name.to_owned())) {
            self.contents
                .chains
                .insert(name.to_owned(), Chain::of(rules()));
        }
    }

    pub fn set(&mut self, name: &str, set: Set) {
        if self.share(Shared::Named(name.to_owned())) {
            self.contents.sets.insert(name.to_owned(), set);
        }
    }

    pub fn address(&mut self, kind: Addresses, address: Address) {
        self.needs.push(Need::Address(kind, address));
    }
}
