//! The entries that belong to one Service port: its name, backends, endpoints and source ranges,
//! and what its algorithm and its way of forwarding need.

use std::{
    collections::{BTreeSet, HashMap},
    ops,
};

use anyhow::Result;
use bytemuck::Zeroable as _;
use foldhash::fast::RandomState;
use ipnet::IpNet;
use proxy_common::{
    balance::{Algorithm, MaglevPage},
    net::{Address, L4Addr},
    service::{
        BackendKey, EndpointState, EndpointStatus, Range, Service, ServiceId, ServiceName, Slot,
    },
};

use super::{
    mirror::{AnyMirror, Digest, Mirror, Presence, ShortName, Summary as _},
    room::{Amounts, Resource},
    store::PortStores,
};
use crate::{
    model::{Name, slots},
    services::plan::{PortPlan, maglev},
};

pub struct Ports {
    names: Mirror<ServiceId, ServiceName, ShortName>,
    services: Mirror<ServiceId, Service>,
    backends: Mirror<Slot, L4Addr>,
    endpoints: Mirror<BackendKey, EndpointStatus>,
    ranges: Mirror<Range, u8>,
    maglev: Mirror<Slot, MaglevPage, Digest>,
    loads: Mirror<BackendKey, i32, Presence>,
    homes: Mirror<BackendKey, Address>,
    /// In the order of their names, as a Service may have thousands.
    ids: HashMap<Name, Vec<ServiceId>, RandomState>,
    /// IDs are not used twice, so that a flow or a frontend never comes to name another port.
    last_id: ServiceId,
    /// These wait for the frontends to stop pointing at them.
    unused_ids: BTreeSet<ServiceId>,
    unused_ranges: BTreeSet<Range>,
    /// The ports whose Maglev tables are known to be those of their lists. Building one takes long.
    tabled: BTreeSet<ServiceId>,
}

impl Ports {
    pub fn adopt(stores: PortStores, referenced: impl Iterator<Item = ServiceId>) -> Result<Self> {
        let mut ports = Self {
            names: Mirror::adopt(stores.names)?,
            services: Mirror::adopt(stores.services)?,
            backends: Mirror::adopt(stores.backends)?,
            endpoints: Mirror::adopt(stores.endpoints)?,
            ranges: Mirror::adopt(stores.ranges)?,
            maglev: Mirror::adopt(stores.maglev)?,
            loads: Mirror::adopt(stores.loads)?,
            homes: Mirror::adopt(stores.homes)?,
            ids: HashMap::default(),
            last_id: ServiceId::NONE,
            unused_ids: BTreeSet::new(),
            unused_ranges: BTreeSet::new(),
            tabled: BTreeSet::new(),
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
            .chain(ports.maglev.entries().keys().map(|slot| slot.service))
            .chain(ports.loads.entries().keys().map(|member| member.service))
            .chain(ports.homes.entries().keys().map(|member| member.service))
            .collect();
        for id in in_use {
            ports.last_id = id;
            if let Some(port) = names.get(&id).and_then(ShortName::restored) {
                let service = Name::new(port.namespace.as_str(), port.name.as_str());
                ports.ids.entry(service).or_default().push(id);
            } else if id != ServiceId::NONE {
                ports.unused_ids.insert(id);
            }
        }
        for ids in ports.ids.values_mut() {
            ids.sort_by_key(|id| names.get(id));
        }
        Ok(ports)
    }

    pub fn has(&self, service: &Name) -> bool {
        self.ids.contains_key(service)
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
        ids.sort_by_key(|id| self.names.entries().get(id));
        let kept: BTreeSet<_> = ids.iter().copied().collect();
        let old = if ids.is_empty() {
            self.ids.remove(service)
        } else {
            self.ids.insert(service.clone(), ids)
        };
        self.unused_ids
            .extend(old.into_iter().flatten().filter(|id| !kept.contains(id)));
        outcome
    }

    pub fn taken(&self) -> Amounts {
        let mut taken = Amounts::default();
        taken[Resource::Ports] = self.names.len();
        taken[Resource::Ranges] = self.ranges.len();
        taken[Resource::Endpoints] = self.endpoints.len();
        taken[Resource::Slots] = self.backends.len();
        taken[Resource::Loads] = self.loads.len();
        taken[Resource::BackendNodes] = self.homes.len();
        taken
    }

    pub fn held_by(&self, service: &Name) -> Amounts {
        let mut held = Amounts::default();
        for &id in self.ids.get(service).into_iter().flatten() {
            held[Resource::Ports] += 1;
            held[Resource::Ranges] += self.ranges.count(ranges_of(id));
            held[Resource::Endpoints] += self.endpoints.count(members_of(id));
            held[Resource::Slots] += self.backends.count(slots_of(id));
            held[Resource::Loads] += self.loads.count(members_of(id));
            held[Resource::BackendNodes] += self.homes.count(members_of(id));
        }
        held
    }

    /// Cuts `plan` down to what the port has, but lets new endpoints take the places of those that
    /// have gone, or a rollout would leave none. Returns whether there is such a port.
    pub fn trim(&self, service: &Name, plan: &mut PortPlan) -> bool {
        let Some(id) = self.serving_id(service, &plan.name) else {
            return false;
        };
        let current = self.current(id);
        (plan.affinity, plan.algorithm) = (current.affinity, current.algorithm);
        let (endpoints, ranges) = (self.endpoints.entries(), self.ranges.entries());
        let is_old = |socket: &L4Addr| endpoints.contains_key(&member(id, socket));
        let staying = plan.endpoints.keys().filter(|it| is_old(it)).count();
        let mut places = staying..self.endpoints.count(members_of(id));
        plan.endpoints.retain(|socket, status| {
            is_old(socket)
                || status.intersects(EndpointState::IN_ANY_SET) && places.next().is_some()
        });
        (plan.source_ranges).retain(|net| ranges.contains_key(&range(id, net)));
        if let Some(homes) = &mut plan.homes {
            let is_direct = self.homes.count(members_of(id)) > 0;
            homes.retain(|socket, _| is_direct && plan.endpoints.contains_key(socket));
        }
        true
    }

    /// The port's ID, if frontends may point at it.
    pub fn serving_id(&self, service: &Name, port: &ServiceName) -> Option<ServiceId> {
        self.id(service, port)
            .filter(|id| self.services.entries().contains_key(id))
    }

    fn id(&self, service: &Name, port: &ServiceName) -> Option<ServiceId> {
        let (ids, port) = (self.ids.get(service)?, ShortName::of(port));
        let place = ids.binary_search_by_key(&Some(&port), |id| self.names.entries().get(id));
        ids.get(place.ok()?).copied()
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
        let wanted: BTreeSet<_> = nets.iter().map(|net| range(id, net)).collect();
        self.unused_ranges.extend(
            self.ranges
                .entries()
                .range(ranges_of(id))
                .map(|(range, _)| *range),
        );
        for range in &wanted {
            self.unused_ranges.remove(range);
        }
        self.ranges.put(wanted.into_iter().map(|range| (range, 1)))
    }

    fn set_backends(&mut self, id: ServiceId, plan: &PortPlan) -> Result<()> {
        let members = plan.endpoints.keys().map(|socket| member(id, socket));
        let known = self.endpoints.entries();
        let added: BTreeSet<_> = members.filter(|it| !known.contains_key(it)).collect();

        let switched = self
            .set_endpoints(id, plan)
            .and_then(|()| self.switch(id, plan));
        // After a failure this frees what was written for nothing, as other Services may need room.
        let socket =
            |member: &BackendKey| L4Addr::new(member.address, member.port, plan.name.protocol);
        self.free_lists(id)?;
        self.endpoints
            .retain(members_of(id), |member| match switched {
                Ok(()) => plan.endpoints.contains_key(&socket(member)),
                Err(_) => !added.contains(member),
            })?;
        let is_endpoint = |member: &BackendKey| self.endpoints.entries().contains_key(member);
        let algorithm = self.current(id).algorithm;
        self.loads.retain(members_of(id), |member| {
            algorithm == Algorithm::LEAST_CONNECTIONS && is_endpoint(member)
        })?;
        self.homes
            .retain(members_of(id), |member| match &plan.homes {
                Some(homes) if switched.is_ok() => homes.contains_key(&socket(member)),
                _ => is_endpoint(member),
            })?;
        switched
    }

    fn current(&self, id: ServiceId) -> Service {
        self.services
            .entries()
            .get(&id)
            .copied()
            .unwrap_or_default()
    }

    /// Writes all that the programs look up once they have picked a backend, or in order to.
    fn set_endpoints(&mut self, id: ServiceId, plan: &PortPlan) -> Result<()> {
        let homes = plan.homes.iter().flatten();
        self.homes
            .put(homes.map(|(socket, home)| (member(id, socket), *home)))?;
        let endpoints = plan
            .endpoints
            .iter()
            .map(|(socket, state)| (member(id, socket), *state));
        let known = self.endpoints.entries();
        let is_reweighed = |(key, new): (_, EndpointStatus)| {
            known.get(&key).is_some_and(|old| old.weight != new.weight)
        };
        if self.tabled.contains(&id) && endpoints.clone().any(is_reweighed) {
            self.tabled.remove(&id);
        }
        if plan.algorithm == Algorithm::LEAST_CONNECTIONS {
            self.loads
                .put(endpoints.clone().map(|(member, _)| (member, 0)))?;
        }
        self.endpoints.put(endpoints)
    }

    /// Writes a changed list beside the current one, and switches to it with one write. A packet
    /// that read the old generation and then finds its list gone reads the generation again.
    fn switch(&mut self, id: ServiceId, plan: &PortPlan) -> Result<()> {
        let sets = [EndpointState::IN_CLUSTER_SET, EndpointState::IN_LOCAL_SET].map(|which| {
            let set: Vec<_> = plan.set(which).collect();
            (which, slots::of(set.iter()), set)
        });
        let [cluster, local] = (sets.each_ref()).map(|(_, slots, set)| slots::arrange(set, slots));
        let list = || (0..).zip(cluster.iter().chain(&local));
        let slot = |generation, index| Slot {
            service: id,
            generation,
            index,
        };

        let mut service = Service {
            generation: self.current(id).generation,
            cluster_set: cluster.len().try_into()?,
            local_set: local.len().try_into()?,
            affinity: plan.affinity,
            algorithm: plan.algorithm,
            traits: plan.traits(),
            padding: [0; 3],
        };
        let mut generation = service.generation;
        let is_reordered =
            list().any(|(index, it)| self.backends.contradicts(&slot(generation, index), it));
        let has_tables = self.tabled.remove(&id) && !is_reordered && service == self.current(id);
        let mut pages = Vec::new();
        if service.has_tables() && !has_tables {
            for (first, (which, slots, set)) in [0, MaglevPage::PER_TABLE].into_iter().zip(&sets) {
                let weights: Vec<_> = plan.weights(*which).collect();
                pages.extend((first..).zip(maglev::pages(set, &weights, slots)));
            }
        }

        // Slots past the end of the current list are not read, so a list may grow in place, unless
        // its tables change with it.
        if is_reordered
            || (pages.iter())
                .any(|(index, it)| self.maglev.contradicts(&slot(generation, *index), it))
        {
            generation = generation.wrapping_add(1);
        }
        self.backends
            .put(list().map(|(index, backend)| (slot(generation, index), *backend)))?;
        self.maglev.put(
            pages
                .into_iter()
                .map(|(index, page)| (slot(generation, index), page)),
        )?;
        service.generation = generation;
        self.services.set(id, Some(service))?;
        if service.has_tables() {
            self.tabled.insert(id);
        }
        Ok(())
    }

    /// Has every Maglev table built again when its port is next installed.
    pub fn doubt_tables(&mut self) {
        self.tabled.clear();
    }

    /// Removes the backends and the tables that the port's entry does not lead to.
    fn free_lists(&mut self, id: ServiceId) -> Result<()> {
        let current = self.current(id);
        self.maglev.retain(slots_of(id), |slot| {
            let set = if slot.index < MaglevPage::PER_TABLE {
                current.cluster_set
            } else {
                current.local_set
            };
            current.has_tables()
                && slot.generation == current.generation
                && slot.index < 2 * MaglevPage::PER_TABLE
                && slot.index % MaglevPage::PER_TABLE < MaglevPage::width(set)
        })?;
        self.backends.retain(slots_of(id), |slot| {
            slot.generation == current.generation
                && slot.index < current.cluster_set + current.local_set
        })
    }

    /// Call this only once the frontends are current. A port's name goes last, so that whatever is
    /// left after a crash is found again.
    pub fn remove_unused(&mut self) -> Result<()> {
        while let Some(&range) = self.unused_ranges.first() {
            self.ranges.set(range, None)?;
            self.unused_ranges.remove(&range);
        }
        while let Some(&id) = self.unused_ids.first() {
            self.tabled.remove(&id);
            self.services.set(id, None)?;
            self.backends.retain(slots_of(id), |_| false)?;
            self.endpoints.retain(members_of(id), |_| false)?;
            self.ranges.retain(ranges_of(id), |_| false)?;
            self.maglev.retain(slots_of(id), |_| false)?;
            self.loads.retain(members_of(id), |_| false)?;
            self.homes.retain(members_of(id), |_| false)?;
            self.names.set(id, None)?;
            self.unused_ids.remove(&id);
        }
        Ok(())
    }

    pub fn mirrors(&mut self) -> [&mut dyn AnyMirror; 8] {
        [
            &mut self.names,
            &mut self.services,
            &mut self.backends,
            &mut self.endpoints,
            &mut self.ranges,
            &mut self.maglev,
            &mut self.loads,
            &mut self.homes,
        ]
    }
}

fn member(id: ServiceId, socket: &L4Addr) -> BackendKey {
    BackendKey::new(id, socket.address, socket.port)
}

fn range(id: ServiceId, net: &IpNet) -> Range {
    let prefix = net.prefix_len() + 128 - net.max_prefix_len();
    Range::new(id, net.addr().into(), prefix)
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

fn members_of(id: ServiceId) -> ops::Range<BackendKey> {
    let first = |service| BackendKey::new(service, Address::default(), 0);
    first(id)..first(after(id))
}

fn ranges_of(id: ServiceId) -> ops::Range<Range> {
    let first = |service| Range {
        service,
        ..Range::zeroed()
    };
    first(id)..first(after(id))
}
