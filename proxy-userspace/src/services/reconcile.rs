//! Makes the Service maps equal to the plans, with the fewest writes, in an order that is right
//! for the packet in flight: a target is written before its reference, and removed after it.

mod admission;
mod mirror;
mod nodes;
mod ports;
mod room;
mod setbacks;
mod shared;
mod sorted;
pub mod store;
#[cfg(test)]
mod tests;
pub mod write_behind;

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context as _, Result};
use foldhash::fast::RandomState;
use proxy_common::{
    net::{Address, L4Addr},
    node::AddressRole,
    service::{EndpointState, EndpointStatus, Frontend, ServiceId, Target},
};

use self::{
    mirror::AnyMirror, nodes::Nodes, ports::Ports, setbacks::Setbacks, shared::Shared,
    store::Stores,
};
pub use self::{mirror::Drift, setbacks::Review};
use crate::{
    input::Problem,
    model::{
        Name,
        cluster::Cluster,
        route::{self, Route, RouteChange, ServicePort},
    },
    services::{
        plan,
        plan::{ServicePlan, node_state::NodeState},
    },
};

/// How many audits it takes to look at every map.
pub const MAPS: usize = 12;

pub struct Reconciler {
    ports: Ports,
    frontends: Shared<L4Addr, Claimant, Frontend>,
    addresses: Shared<Address, AddressRole, AddressRole>,
    targets: Shared<L4Addr, Target, Target>,
    nodes: Nodes,
    footprints: HashMap<Name, Box<Footprint>, RandomState>,
    /// What the plans were made for. `None` before the first sync.
    node_state: Option<NodeState>,
    /// The Services to plan at the next sync. Those whose writes failed stay here.
    pending: BTreeSet<Name>,
    setbacks: Setbacks,
    /// How many audits there have been.
    audits: usize,
}

/// A Service's bid for a socket.
#[derive(Clone, PartialEq)]
struct Claimant {
    service: Name,
    created: i64,
    route: Route,
}

impl Claimant {
    /// The same on every node and after every restart: by kind, then by age, then by name.
    fn winner(claimants: &[Self]) -> Option<&Self> {
        claimants
            .iter()
            .min_by_key(|bid| (bid.route.frontend.kind, bid.created, &bid.service))
    }
}

/// What one Service has put into the shared maps, and what it has been told that it cannot have.
#[derive(Default)]
struct Footprint {
    frontends: Box<[(L4Addr, Claimant)]>,
    addresses: Box<[(Address, AddressRole)]>,
    /// Their endpoints are its targets.
    ports: Box<[Arc<ServicePort>]>,
    objections: Box<[Problem]>,
    reported: BTreeSet<Problem>,
}

impl Footprint {
    fn targets(&self) -> Vec<(L4Addr, Target)> {
        let endpoints = self.ports.iter().flat_map(|port| &port.endpoints);
        let target = |(socket, state): &(L4Addr, EndpointStatus)| {
            let mut target = Target::empty();
            target.set(
                Target::ON_THIS_NODE,
                state.contains(EndpointState::ON_THIS_NODE),
            );
            (*socket, target)
        };
        endpoints.map(target).collect()
    }
}

#[derive(Debug, Default)]
pub struct Report {
    /// Map entries written or removed.
    pub written: u64,
    /// Map entries that there are now.
    pub entries: usize,
    /// Each is reported once, when it first arises.
    pub refusals: Vec<(Name, Problem)>,
    /// Those that are no one Service's fault. The next sync tries again.
    pub failures: Vec<anyhow::Error>,
    /// Whether all Nodes are to be watched.
    pub wants_peers: bool,
    /// The frontends that may lead elsewhere now, each once.
    pub routes: Vec<RouteChange>,
}

impl Reconciler {
    /// Starts from what the kernel has. It writes nothing until the first sync.
    pub fn adopt(stores: Stores) -> Result<Self> {
        let frontends = Shared::adopt(stores.frontends, |bids: &[Claimant]| {
            Claimant::winner(bids).map(|winner| winner.route.frontend)
        })?;
        let referenced = frontends.written().map(|frontend| frontend.service);
        let ports = Ports::adopt(stores.ports, referenced)?;
        Ok(Self {
            pending: ports.service_names().collect(),
            ports,
            frontends,
            addresses: Shared::adopt(stores.addresses, |roles| {
                roles.iter().copied().reduce(|a, b| a | b)
            })?,
            targets: Shared::adopt(stores.targets, |uses| {
                uses.iter().copied().reduce(|a, b| a | b)
            })?,
            nodes: Nodes::adopt(stores.nodes)?,
            footprints: HashMap::default(),
            node_state: None,
            setbacks: Setbacks::default(),
            audits: 0,
        })
    }

    pub fn sync(
        &mut self,
        cluster: &Cluster,
        touched: BTreeSet<Name>,
        node: NodeState,
        now: Instant,
    ) -> Report {
        let mut report = self.begin_sync(cluster, touched, node, now);
        self.finish_sync(&mut report);
        report
    }

    /// Plans, writes the ports, and settles the routes. No frontend changes yet.
    pub fn begin_sync(
        &mut self,
        cluster: &Cluster,
        mut touched: BTreeSet<Name>,
        node: NodeState,
        now: Instant,
    ) -> Report {
        let mut report = Report::default();
        touched.append(&mut self.pending);
        if self.node_state.as_ref() != Some(&node) {
            touched.extend(cluster.service_names().cloned());
            let roles = |node: &NodeState| -> Vec<_> {
                node.addresses
                    .iter()
                    .map(|&(ip, role)| (ip.into(), role))
                    .collect()
            };
            let old = self.node_state.as_ref().map(roles).unwrap_or_default();
            self.addresses.exchange(&old, &roles(&node));
        }
        let outcome = self.ports.set_ranges(ServiceId::NONE, &node.pod_sources);
        report.failures.extend(outcome.err());
        report.failures.extend(self.nodes.sync(cluster, now).err());
        report.wants_peers = self.nodes.wants_peers();

        for name in &touched {
            self.setbacks.note_change(name);
        }
        touched.extend(self.setbacks.names().cloned());
        // Services that are served already have the first claim to room.
        let (old, new): (Vec<_>, Vec<_>) = touched.iter().partition(|it| self.ports.has(it));
        for name in old.into_iter().chain(new) {
            let service = cluster.service(name);
            if service.is_some() && self.setbacks.must_wait(name, &self.taken(), now) {
                continue;
            }
            let plan = service.map(|service| {
                plan::service(
                    name,
                    service,
                    &cluster.slices_of(name),
                    &node,
                    cluster.peers(),
                )
                .passing_over(cluster.silent())
            });
            let created = service.map_or(0, |service| service.created);
            if let Err(error) = self.admit(name, created, plan.unwrap_or_default(), now) {
                report
                    .failures
                    .push(error.context(format!("Service {name}")));
                self.pending.insert(name.clone());
            }
        }

        if touched.iter().any(|name| cluster.service(name).is_none()) {
            self.setbacks.note_deletion();
        }

        // A Service may have won or lost a socket by another's change.
        touched.extend(self.frontends.unsettled().map(|bid| bid.service.clone()));
        report.refusals = self.new_refusals(touched);

        for socket in self.frontends.unsettled_keys() {
            let winner = Claimant::winner(self.frontends.wanted(&socket));
            report
                .routes
                .push((socket, winner.map(|winner| winner.route.clone())));
        }
        self.node_state = Some(node);
        report
    }

    /// Writes the maps that Services share, and removes what nothing leads to any more.
    pub fn finish_sync(&mut self, report: &mut Report) {
        let flushed = [
            self.targets.flush(),
            self.frontends.flush(),
            self.addresses.flush(),
        ];
        let are_frontends_current = flushed[1].is_ok();
        report
            .failures
            .extend(flushed.into_iter().filter_map(Result::err));
        if are_frontends_current {
            report.failures.extend(self.ports.remove_unused().err());
        }

        for mirror in self.mirrors() {
            report.entries += mirror.len();
            report.written += mirror.take_written();
        }
    }

    /// Compares one map, each in its turn, with what was written to it, and repairs it. What that
    /// leaves to do is done by the next sync.
    pub fn audit(&mut self) -> Result<Drift> {
        let turn = self.audits % MAPS;
        self.audits += 1;
        let drift = self.mirrors().nth(turn).context("no such map")?.audit()?;
        if !drift.is_repaired {
            self.pending.extend(self.ports.service_names());
            self.ports.doubt_tables();
            self.frontends.unsettle();
            self.addresses.unsettle();
            self.targets.unsettle();
            self.nodes.unsettle();
        }
        Ok(drift)
    }

    fn mirrors(&mut self) -> impl Iterator<Item = &mut dyn AnyMirror> {
        self.ports.mirrors().into_iter().chain([
            self.frontends.mirror(),
            self.addresses.mirror(),
            self.targets.mirror(),
            self.nodes.mirror(),
        ])
    }

    fn install(&mut self, name: &Name, created: i64, plan: ServicePlan) -> Result<()> {
        let outcome = self.ports.install(name, &plan.ports);
        let mut old = self.footprints.remove(name).unwrap_or_default();
        let (mut ports, mut frontends) = (Vec::new(), Vec::new());
        for port in &plan.ports {
            let Some(id) = self.ports.serving_id(name, &port.name) else {
                continue;
            };
            let shared = Arc::new(ServicePort {
                name: route::full_name(&port.name).into(),
                endpoints: port
                    .endpoints
                    .iter()
                    .map(|(&socket, &state)| (socket, state))
                    .collect(),
                source_ranges: port.source_ranges.as_slice().into(),
                affinity: port.affinity,
                algorithm: port.algorithm,
                fails_over: port.fails_over,
            });
            frontends.extend(port.frontends.iter().map(|&(socket, frontend)| {
                let route = Route {
                    frontend: Frontend {
                        service: id,
                        ..frontend
                    },
                    port: shared.clone(),
                };
                let bid = Claimant {
                    service: name.clone(),
                    created,
                    route,
                };
                (socket, bid)
            }));
            ports.push(shared);
        }
        let addresses = plan.addresses.iter().map(|&(ip, role)| (ip.into(), role));
        // Copies, since shrinking in place would leave a hole behind each.
        let new = Footprint {
            frontends: frontends.as_slice().into(),
            addresses: addresses.collect(),
            ports: ports.as_slice().into(),
            objections: plan.refusals.into(),
            reported: mem::take(&mut old.reported),
        };
        self.frontends.exchange(&old.frontends, &new.frontends);
        self.addresses.exchange(&old.addresses, &new.addresses);
        self.targets.exchange(&old.targets(), &new.targets());
        if !plan.ports.is_empty() || !new.addresses.is_empty() {
            self.footprints.insert(name.clone(), new.into());
        }
        outcome
    }

    fn new_refusals(&mut self, services: BTreeSet<Name>) -> Vec<(Name, Problem)> {
        let mut refusals = Vec::new();
        for name in services {
            let Some(footprint) = self.footprints.get_mut(&name) else {
                continue;
            };
            let lost = footprint.frontends.iter().filter_map(|(socket, bid)| {
                let winner = Claimant::winner(self.frontends.wanted(socket))?;
                let cause = format_args!(
                    "it is the {} of Service {}",
                    winner.route.frontend.kind.name(),
                    winner.service
                );
                (winner.service != name)
                    .then(|| plan::refusal(socket, bid.route.frontend.kind, cause))
            });
            let current = lost.chain(footprint.objections.iter().cloned()).collect();
            let reported = mem::replace(&mut footprint.reported, current);
            let new = footprint.reported.difference(&reported);
            refusals.extend(new.map(|problem| (name.clone(), problem.clone())));
        }
        refusals
    }
}
