//! The frontends that have failover, indexed by backend. This module does no I/O.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use proxy_common::{
    balance::Algorithm,
    net::L4Addr,
    service::{ClientPolicy, EndpointState as State},
};

use crate::{
    bpf::lookup::as_node_port,
    model::route::{Route, RouteChange, ServicePort},
};

#[derive(Default)]
pub struct View {
    routes: HashMap<L4Addr, Route>,
    /// The frontends whose flows may stay with each backend.
    frontends: HashMap<L4Addr, Vec<L4Addr>>,
}

#[derive(Default)]
pub struct News {
    pub arrived: Vec<L4Addr>,
    /// These serve no frontend any more.
    pub departed: Vec<L4Addr>,
    /// Each changed frontend's port, as it was and as it is.
    pub ports: Vec<[Option<Arc<ServicePort>>; 2]>,
}

fn serving(route: &Route) -> impl Iterator<Item = &L4Addr> {
    route.port.with(State::SERVING | State::READY)
}

impl View {
    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    pub fn count_backends(&self) -> usize {
        self.frontends.len()
    }

    /// One with an address of its own beats a NodePort.
    pub fn frontend(&self, destination: L4Addr) -> L4Addr {
        if self.routes.contains_key(&destination) {
            destination
        } else {
            as_node_port(&destination)
        }
    }

    pub fn has(&self, backend: &L4Addr) -> bool {
        self.frontends.contains_key(backend)
    }

    pub fn change(&mut self, routes: Vec<RouteChange>) -> News {
        let (mut news, mut former, mut staying) =
            (News::default(), BTreeSet::new(), BTreeSet::new());
        for (frontend, new) in routes {
            let old = self.routes.remove(&frontend);
            for backend in old.iter().flat_map(serving) {
                self.frontends
                    .entry(*backend)
                    .or_default()
                    .retain(|it| *it != frontend);
                former.insert(*backend);
            }
            // A Service that gives up failover has not lost its backends.
            staying.extend(new.iter().flat_map(serving).copied());
            let new = new.filter(|it| it.port.fails_over);
            for backend in new.iter().flat_map(serving) {
                let frontends = self.frontends.entry(*backend).or_insert_with(|| {
                    news.arrived.push(*backend);
                    Vec::with_capacity(1)
                });
                frontends.push(frontend);
            }
            news.ports
                .push([&old, &new].map(|it| Some(it.as_ref()?.port.clone())));
            self.routes.extend(new.map(|route| (frontend, route)));
        }
        for backend in former {
            if self.frontends.get(&backend).is_some_and(Vec::is_empty) {
                self.frontends.remove(&backend);
                news.departed
                    .extend((!staying.contains(&backend)).then_some(backend));
            }
        }
        news
    }

    /// How many flows a backend should have answered, when by each of its frontends each other
    /// backend has `answered` so many. A frontend counts only if any client's flow may go to any of
    /// them, and is seen to be answered.
    pub fn fair_share(
        &self,
        backend: &L4Addr,
        mut answered: impl FnMut(L4Addr, L4Addr) -> f64,
    ) -> f64 {
        let share = |socket: &L4Addr| {
            let Route { frontend, port } = self.routes.get(socket)?;
            let policies = frontend.pods | frontend.outside;
            let is_even = port.affinity == 0
                && port.algorithm != Algorithm::LEAST_CONNECTIONS
                && !policies.intersects(ClientPolicy::LOCAL_SET | ClientPolicy::DIRECT_RETURN);
            let own = port
                .member(backend)
                .filter(|it| is_even && it.contains(State::IN_CLUSTER_SET))?;
            let (mut flows, mut weight) = (0.0, 0.0);
            for (other, member) in &port.endpoints {
                if other != backend && member.contains(State::IN_CLUSTER_SET) {
                    flows += answered(*socket, *other);
                    weight += f64::from(member.weight);
                }
            }
            // One answer of a light backend's must not pass for many.
            Some(flows * (f64::from(own.weight) / weight).min(1.0))
        };
        let frontends = self.frontends.get(backend).into_iter().flatten();
        frontends.filter_map(share).sum()
    }
}
