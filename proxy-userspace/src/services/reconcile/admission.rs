//! Refuses a Service that cannot be programmed, so that it holds up no other.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    balance::Algorithm,
    net::{Address, L4Addr},
    service::EndpointState,
};

use super::{
    Claimant, Reconciler,
    mirror::Full,
    room::{Amounts, Resource},
    setbacks::{Review, Wait},
};
use crate::{
    model::Name,
    services::plan::{PortPlan, ServicePlan},
};

/// About ten times what it takes to plan one.
const REST_PER_ENDPOINT: Duration = Duration::from_micros(10);

impl Reconciler {
    /// Installs the plan, or of one that does not fit, as much as the maps have already.
    /// It fails only for what is not the Service's fault.
    pub(super) fn admit(
        &mut self,
        name: &Name,
        created: i64,
        mut plan: ServicePlan,
        now: Instant,
    ) -> Result<()> {
        let is_retry = self.setbacks.begin_try(name);
        let need = need(&plan.ports);
        let rest = REST_PER_ENDPOINT * need[Resource::Endpoints].try_into().unwrap_or(u32::MAX);
        let mut growth = need.beyond(&self.ports.held_by(name));
        let frontends = plan.ports.iter().flat_map(|port| &port.frontends);
        growth[Resource::Frontends] = self.frontends.count_new(frontends.map(|it| it.0));
        growth[Resource::Addresses] =
            (self.addresses).count_new(plan.addresses.iter().map(|it| it.0.into()));

        let shortage = growth.shortage(&self.taken());
        if let Some(resource) = shortage {
            self.trim(name, &mut plan);
            let cause = format!("it does not fit within {resource}");
            (self.setbacks).add(name, cause, Wait::Room(growth), rest, now);
        }
        let outcome = self.install(name, created, plan);
        if is_retry && let Some(footprint) = self.footprints.get(name) {
            // The table may have refused these routes, and must be given them again.
            let sockets = footprint.frontends.iter().map(|(socket, _)| *socket);
            self.frontends.unsettle_some(sockets);
        }
        match outcome {
            Err(error) if error.is::<Full>() => {
                if shortage.is_none() {
                    (self.setbacks).add(name, error.to_string(), Wait::PauseOrChange, rest, now);
                }
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// What is left still follows the Service, so that a pod that has gone gets no new flows.
    fn trim(&self, name: &Name, plan: &mut ServicePlan) {
        plan.ports.retain_mut(|port| self.ports.trim(name, port));
        for port in &mut plan.ports {
            port.frontends.retain(|it| self.frontends.has(&it.0));
        }
        let is_new = plan.ports.is_empty();
        (plan.addresses).retain(|it| !is_new && self.addresses.has(&Address::from(it.0)));
    }

    pub(super) fn taken(&self) -> Amounts {
        let mut taken = self.ports.taken();
        taken[Resource::Frontends] = self.frontends.taken();
        taken[Resource::Addresses] = self.addresses.taken();
        taken
    }

    /// Ends a sync, with the frontends whose routes the nftables table has `refused`, and why.
    pub fn review(&mut self, refused: Vec<(L4Addr, String)>, now: Instant) -> Review {
        let owner = |(socket, cause)| {
            let winner = Claimant::winner(self.frontends.wanted(&socket))?;
            Some((winner.service.clone(), cause))
        };
        let owners: BTreeMap<_, _> = refused.into_iter().filter_map(owner).collect();
        for (name, cause) in owners {
            (self.setbacks).add(&name, cause, Wait::Pause, Duration::ZERO, now);
        }
        self.setbacks.review(&self.taken())
    }

    /// Whether the Service has been refused so wholly that it has no frontend.
    pub fn is_shut_out(&self, name: &Name) -> bool {
        self.setbacks.has(name)
            && (self.footprints.get(name)).is_none_or(|it| it.frontends.is_empty())
    }
}

/// Of all but what Services may share.
fn need(ports: &[PortPlan]) -> Amounts {
    let mut need = Amounts::default();
    for port in ports {
        let endpoints = port.endpoints.len();
        let sets = [EndpointState::IN_CLUSTER_SET, EndpointState::IN_LOCAL_SET];
        need[Resource::Ports] += 1;
        need[Resource::Ranges] += port.source_ranges.len();
        need[Resource::Endpoints] += endpoints;
        need[Resource::Slots] += sets.into_iter().flat_map(|set| port.set(set)).count();
        need[Resource::BackendNodes] += port.homes.as_ref().map_or(0, BTreeMap::len);
        need[Resource::Pairs] += endpoints * port.frontends.len();
        if port.algorithm == Algorithm::LEAST_CONNECTIONS {
            need[Resource::Loads] += endpoints;
        }
        if port.affinity > 0 {
            need[Resource::StickyPairs] += endpoints * port.frontends.len();
        }
    }
    need
}
