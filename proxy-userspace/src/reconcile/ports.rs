//! The entries that belong to one Service port: its name, backends, endpoints and source ranges.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops,
};

use anyhow::Result;
use bytemuck::Zeroable as _;
use ipnet::IpNet;
use proxy_common::{
    balance::Algorithm,
    net::{Address, Socket},
    service::{EndpointState, Member, Range, Service, ServiceId, ServiceName, Slot},
};

use super::mirror::{Mirror, PortStores};
use crate::{model::Name, plan::PortPlan};

pub struct Ports {
    names: Mirror<ServiceId, ServiceName>,
    services: Mirror<ServiceId, Service>,
    backends: Mirror<Slot, Socket>,
    endpoints: Mirror<Member, EndpointState>,
    ranges: Mirror<Range, u8>,
    ids: HashMap<Name, Vec<ServiceId>>,
    /// IDs are not used twice, so that a flow or a frontend never comes to name another port.
    last_id: ServiceId,
    /// These wait for the frontends to stop pointing at them.
    unused_ids: BTreeSet<ServiceId>,
    unused_ranges: BTreeSet<Range>,
}

impl Ports {
    pub fn adopt(stores: PortStores, referenced: impl Iterator<Item = ServiceId>) -> Result<Self> {
        let mut ports = Self {
            names: Mirror::adopt(stores.names)?,
            services: Mirror::adopt(stores.services)?,
            backends: Mirror::adopt(stores.backends)?,
            endpoints: Mirror::adopt(stores.endpoints)?,
            ranges: Mirror::adopt(stores.ranges)?,
            ids: HashMap::new(),
            last_id: ServiceId::NONE,
            unused_ids: BTreeSet::new(),
            unused_ranges: BTreeSet::new(),
        };
        let names = ports.names.entries();
        let in_use: BTreeSet<_> = referenced
            .chain(names.keys().copied())
            .chain(ports.services.entries().keys().copied())
            .chain(ports.backends.entries().keys().map(|slot| slot.service))
            .chain(
                ports
                    .endpoints
                    .entries()
                    .keys()
                    .map(|member| member.service),
            )
            .chain(ports.ranges.entries().keys().map(|range| range.service))
            .collect();
        for id in in_use {
            ports.last_id = id;
            if let Some(port) = names.get(&id) {
                let service = Name::new(port.namespace.as_str(), port.name.as_str());
                ports.ids.entry(service).or_default().push(id);
            } else if id != ServiceId::NONE {
                ports.unused_ids.insert(id);
            }
        }
        Ok(ports)
    }

    pub fn service_names(&self) -> impl Iterator<Item = Name> {
        self.ids.keys().cloned()
    }

    /// Makes `plans` the ports of `service`, as far as the kernel takes them. A port that cannot
    /// be written keeps the backends that it had.
    pub fn install(&mut self, service: &Name, plans: &[PortPlan]) -> Result<()> {
        let (mut ids, mut outcome) = (Vec::with_capacity(plans.len()), Ok(()));
        for plan in plans {
            let written = self.ensure_id(service, &plan.name).and_then(|id| {
                ids.push(id);
                self.set_ranges(id, &plan.source_ranges)?;
                self.set_backends(id, plan)
            });
            outcome = outcome.and(written);
        }
        let old = if ids.is_empty() {
            self.ids.remove(service)
        } else {
            self.ids.insert(service.clone(), ids.clone())
        };
        self.unused_ids
            .extend(old.into_iter().flatten().filter(|id| !ids.contains(id)));
        outcome
    }

    /// The port's ID, if frontends may point at it.
    pub fn serving_id(&self, service: &Name, port: &ServiceName) -> Option<ServiceId> {
        self.id(service, port)
            .filter(|id| self.services.entries().contains_key(id))
    }

    fn id(&self, service: &Name, port: &ServiceName) -> Option<ServiceId> {
        let mut ids = self.ids.get(service)?.iter().copied();
        ids.find(|id| self.names.entries().get(id) == Some(port))
    }

    fn ensure_id(&mut self, service: &Name, port: &ServiceName) -> Result<ServiceId> {
        if let Some(id) = self.id(service, port) {
            return Ok(id);
        }
        let id = after(self.last_id);
        self.names.set(id, Some(*port))?;
        self.last_id = id;
        Ok(id)
    }

    pub fn set_ranges(&mut self, id: ServiceId, nets: &[IpNet]) -> Result<()> {
        let range = |net: &IpNet| {
            Range::new(
                id,
                net.addr().into(),
                net.prefix_len() + 128 - net.max_prefix_len(),
            )
        };
        let wanted: BTreeSet<_> = nets.iter().map(range).collect();
        self.unused_ranges.extend(
            self.ranges
                .entries()
                .range(ranges_of(id))
                .map(|(range, _)| *range),
        );
        for range in &wanted {
            self.unused_ranges.remove(range);
        }
        wanted
            .into_iter()
            .try_for_each(|range| self.ranges.set(range, Some(1)))
    }

    fn set_backends(&mut self, id: ServiceId, plan: &PortPlan) -> Result<()> {
        let member = |socket: &Socket| Member::new(id, socket.address, socket.port);
        let wanted: BTreeMap<_, _> = plan
            .endpoints
            .iter()
            .map(|(socket, state)| (member(socket), *state))
            .collect();
        let known = self.endpoints.entries();
        let added: BTreeSet<_> = wanted
            .keys()
            .filter(|member| !known.contains_key(member))
            .collect();

        let switched = self.switch(id, plan, &wanted);
        // After a failure this frees what was written for nothing, as other Services may need room.
        let current = self
            .services
            .entries()
            .get(&id)
            .copied()
            .unwrap_or_default();
        let length = current.cluster_set + current.local_set;
        self.backends.retain(slots_of(id), |slot| {
            slot.generation == current.generation && slot.index < length
        })?;
        self.endpoints
            .retain(members_of(id), |member| match switched {
                Ok(()) => wanted.contains_key(member),
                Err(_) => !added.contains(member),
            })?;
        switched
    }

    /// Writes a changed list beside the current one, and switches to it with one write. A packet
    /// that read the old generation and then finds its list gone reads the generation again.
    fn switch(
        &mut self,
        id: ServiceId,
        plan: &PortPlan,
        endpoints: &BTreeMap<Member, EndpointState>,
    ) -> Result<()> {
        for (member, state) in endpoints {
            self.endpoints.set(*member, Some(*state))?;
        }
        let cluster: Vec<_> = plan.set(EndpointState::IN_CLUSTER_SET).collect();
        let local: Vec<_> = plan.set(EndpointState::IN_LOCAL_SET).collect();
        let list = || (0..).zip(cluster.iter().chain(&local));
        let slot = |generation, index| Slot {
            service: id,
            generation,
            index,
        };

        let mut generation = self
            .services
            .entries()
            .get(&id)
            .map_or(0, |current| current.generation);
        // Slots past the end of the current list are not read, so a list may grow in place.
        let differs = |(index, backend)| {
            self.backends
                .entries()
                .get(&slot(generation, index))
                .is_some_and(|current| current != backend)
        };
        if list().any(differs) {
            generation = generation.wrapping_add(1);
        }
        for (index, backend) in list() {
            self.backends.set(slot(generation, index), Some(*backend))?;
        }
        let service = Service {
            generation,
            cluster_set: cluster.len().try_into()?,
            local_set: local.len().try_into()?,
            affinity: plan.affinity,
            algorithm: Algorithm::RANDOM,
        };
        self.services.set(id, Some(service))
    }

    /// Call this only once the frontends are current. A port's name goes last, so that whatever is
    /// left after a crash is found again.
    pub fn remove_unused(&mut self) -> Result<()> {
        while let Some(&range) = self.unused_ranges.first() {
            self.ranges.set(range, None)?;
            self.unused_ranges.remove(&range);
        }
        while let Some(&id) = self.unused_ids.first() {
            self.services.set(id, None)?;
            self.backends.retain(slots_of(id), |_| false)?;
            self.endpoints.retain(members_of(id), |_| false)?;
            self.ranges.retain(ranges_of(id), |_| false)?;
            self.names.set(id, None)?;
            self.unused_ids.remove(&id);
        }
        Ok(())
    }

    pub fn entries(&self) -> usize {
        self.names.entries().len()
            + self.services.entries().len()
            + self.backends.entries().len()
            + self.endpoints.entries().len()
            + self.ranges.entries().len()
    }

    pub fn take_written(&mut self) -> u64 {
        self.names.take_written()
            + self.services.take_written()
            + self.backends.take_written()
            + self.endpoints.take_written()
            + self.ranges.take_written()
    }
}

fn after(id: ServiceId) -> ServiceId {
    ServiceId {
        id: id.id.saturating_add(1),
    }
}

fn slots_of(id: ServiceId) -> ops::Range<Slot> {
    let first = |service| Slot {
        service,
        ..Slot::zeroed()
    };
    first(id)..first(after(id))
}

fn members_of(id: ServiceId) -> ops::Range<Member> {
    let first = |service| Member::new(service, Address::default(), 0);
    first(id)..first(after(id))
}

fn ranges_of(id: ServiceId) -> ops::Range<Range> {
    let first = |service| Range {
        service,
        ..Range::zeroed()
    };
    first(id)..first(after(id))
}
