//! The node's flows, each once: those that conntrack has, and those that only the programs know.

use std::collections::{HashMap, hash_map};

use anyhow::Result;
use proxy_common::{
    flow::{Flow, Phase, Role},
    net::{L4Addr, Tuple},
    service::{BackendKey, ServiceId},
};

use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{self, Entry, Stage},
};

pub struct Tracked<'a> {
    /// As the client sent it.
    pub original: Tuple,
    /// As the backend gets it.
    pub delivered: Tuple,
    /// [`ServiceId::NONE`] if it is for no frontend.
    pub service: ServiceId,
    pub phase: Phase,
    pub keeper: Keeper<'a>,
}

pub enum Keeper<'a> {
    Programs(&'a Flow),
    /// With the role of the record that the programs have besides.
    Conntrack(&'a Entry, Option<Role>),
}

/// Visits the Services' flows. `with_others` adds those that go straight to an endpoint, and those
/// with DNAT whose frontend is unknown, as after their Service is deleted.
pub fn each(
    maps: &Maps,
    with_others: bool,
    mut visit: impl FnMut(&Tracked<'_>) -> Result<()>,
) -> Result<()> {
    let (now, timeouts) = (bpf::now()?, maps.settings()?.timeouts);
    let mut records = HashMap::new();
    // The records come first, so that a flow which is exported meanwhile is not missed.
    maps.flows.scan(|key, flow| {
        if !flow.is_expired(key.protocol, now, &timeouts) {
            records.insert(*key, *flow);
        }
        Ok(())
    })?;
    let mut frontends = Frontends::new(maps);
    for (key, flow) in records
        .iter()
        .filter(|(_, it)| it.is_unknown_to_conntrack())
    {
        // The record's own ID may have outlived its frontend.
        let service = frontends.service_at(key.to())?;
        if service == ServiceId::NONE && !with_others {
            continue;
        }
        let delivered = match flow.role {
            Role::RELAYED => Tuple::new(key.from(), flow.backend(key)),
            _ => flow.delivered(key),
        };
        visit(&Tracked {
            original: *key,
            delivered,
            service,
            phase: flow.phase(key.protocol),
            keeper: Keeper::Programs(flow),
        })?;
    }
    let visit_entry = |entry: &Entry| {
        let (record, service) = (records.get(&entry.original), frontends.service_of(entry)?);
        let is_wanted = service != ServiceId::NONE
            || with_others
                && (entry.is_redirected() || maps.targets.get(&entry.reply.from())?.is_some());
        if !is_wanted || record.is_some_and(Flow::is_unknown_to_conntrack) {
            return Ok(());
        }
        let leaving = entry.reply.reversed();
        let passing = records.get(&leaving).filter(|it| it.role == Role::PASSING);
        visit(&Tracked {
            original: entry.original,
            delivered: passing.map_or(leaving, |it| it.delivered(&leaving)),
            service,
            phase: phase(entry),
            keeper: Keeper::Conntrack(entry, record.map(|it| it.role)),
        })
    };
    if with_others {
        conntrack::each_entry(visit_entry)
    } else {
        conntrack::each_redirected(visit_entry)
    }
}

pub fn phase(entry: &Entry) -> Phase {
    match entry.stage {
        Stage::Opening => Phase::Opening,
        Stage::Open => Phase::Open,
        Stage::HalfClosed(_) => Phase::HalfClosed,
        Stage::Closed => Phase::Closed,
    }
}

/// How many Services' flows to each backend have neither closed nor expired.
pub fn live_by_backend(maps: &Maps) -> Result<HashMap<BackendKey, u64>> {
    let mut live = HashMap::new();
    each(maps, false, |flow| {
        if flow.phase != Phase::Closed {
            let backend = flow.delivered.to();
            *live
                .entry(BackendKey::new(flow.service, backend.address, backend.port))
                .or_default() += 1;
        }
        Ok(())
    })?;
    Ok(live)
}

/// Looks each frontend up once, so it is for one pass over many flows or packets.
pub struct Frontends<'a> {
    maps: &'a Maps,
    known: HashMap<L4Addr, ServiceId>,
}

impl<'a> Frontends<'a> {
    pub fn new(maps: &'a Maps) -> Self {
        let known = HashMap::new();
        Self { maps, known }
    }

    /// Returns [`ServiceId::NONE`] for a socket that is no frontend.
    pub fn service_at(&mut self, socket: L4Addr) -> Result<ServiceId> {
        Ok(match self.known.entry(socket) {
            hash_map::Entry::Occupied(known) => *known.get(),
            hash_map::Entry::Vacant(place) => {
                *place.insert(self.maps.frontend(&socket)?.unwrap_or_default().service)
            }
        })
    }

    pub fn service_of(&mut self, entry: &Entry) -> Result<ServiceId> {
        if entry.is_redirected() {
            self.service_at(entry.original.to())
        } else {
            Ok(ServiceId::NONE)
        }
    }
}
