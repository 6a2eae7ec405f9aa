//! Describes the Service maps as text that can be compared, without the IDs and generations that
//! depend on history.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    hash::{DefaultHasher, Hash as _, Hasher as _},
    net::SocketAddr,
};

use anyhow::Result;
use proxy_common::{
    net::L4Addr,
    service::{
        BackendKey, EndpointStatus, Frontend, PassedOver, Service, ServiceId, ServiceName, Slot,
    },
};
use serde::Serialize;

use super::memory::entries;
use crate::{
    model::{
        silence::{Silence, Silent},
        with_port,
    },
    services::reconcile::store::{PortStores, Stores},
};

const PRESENT: &str = "present";

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Difference {
    /// `None` for an entry that is no one Service's.
    pub service: Option<String>,
    pub entry: String,
    pub expected: Option<String>,
    pub found: Option<String>,
}

pub struct Facts {
    names: BTreeMap<ServiceId, ServiceName>,
    /// By Service port and entry.
    facts: BTreeMap<(Option<String>, String), String>,
}

/// The backends that these maps pass over. Only the agent that wrote them knows why.
pub fn silent(stores: &Stores) -> Result<Silent> {
    let (names, mut silent) = (entries(&*stores.ports.names)?, Silent::new());
    stores.ports.endpoints.read(&mut |key, member| {
        if let Some(name) = names.get(&key.service).filter(|_| member.is_passed_over()) {
            let silence = Silence {
                since: member.since,
                by_comparison: member.passed_over.contains(PassedOver::BY_COMPARISON),
            };
            silent.insert(L4Addr::new(key.address, key.port, name.protocol), silence);
        }
    })?;
    Ok(silent)
}

/// The names of the flags that are set.
macro_rules! words {
    ($flags:expr) => {{
        let names: Vec<_> = $flags.iter_names().map(|(name, _)| name).collect();
        match names.join(" ").to_lowercase().replace('_', "-") {
            none if none.is_empty() => "plain".to_owned(),
            words => words,
        }
    }};
}

impl Facts {
    pub fn of(stores: &Stores) -> Result<Self> {
        let mut facts = Self {
            names: entries(&*stores.ports.names)?,
            facts: BTreeMap::new(),
        };
        facts.read_shared(stores)?;
        facts.read_ports(&stores.ports)?;
        facts.read_lists(&stores.ports)?;
        Ok(facts)
    }

    pub fn differences(self, mut found: Self) -> BTreeSet<Difference> {
        let difference = |(service, entry), expected, found| Difference {
            service,
            entry,
            expected,
            found,
        };
        let mut differences = BTreeSet::new();
        for (key, expected) in self.facts {
            let found = found.facts.remove(&key);
            if found.as_ref() != Some(&expected) {
                differences.insert(difference(key, Some(expected), found));
            }
        }
        let surplus = found.facts.into_iter();
        differences.extend(surplus.map(|(key, found)| difference(key, None, Some(found))));
        differences
    }

    fn add(&mut self, id: ServiceId, entry: impl Display, fact: impl Display) {
        let service = match self.names.get(&id) {
            Some(port) => {
                let service = format!("{}/{}", port.namespace.as_str(), port.name.as_str());
                Some(with_port(&service, port.port_name.as_str()))
            }
            None => (id != ServiceId::NONE).then(|| format!("#{}", id.id)),
        };
        // An entry that is there twice must not hide behind itself.
        self.facts
            .entry((service, entry.to_string()))
            .and_modify(|known| *known = format!("{known}; {fact}"))
            .or_insert_with(|| fact.to_string());
    }

    /// For an entry that does not show which of a Service's families it is of.
    fn add_in_family(&mut self, id: ServiceId, entry: impl Display, fact: impl Display) {
        match self.names.get(&id).map(|port| port.ip_version) {
            Some(version) => self.add(id, format_args!("IPv{version} {entry}"), fact),
            None => self.add(id, entry, fact),
        }
    }

    fn add_member(&mut self, kind: &str, member: &BackendKey, fact: impl Display) {
        let socket = SocketAddr::new(member.address.ip(), member.port);
        self.add(member.service, format_args!("{kind} {socket}"), fact);
    }

    fn read_shared(&mut self, stores: &Stores) -> Result<()> {
        let nobody = ServiceId::NONE;
        stores.frontends.read(&mut |socket, frontend| {
            let Frontend {
                service,
                kind,
                pods,
                host,
                outside,
            } = *frontend;
            let [pods, host, outside] = [pods, host, outside].map(|it| words!(it));
            let fact = format_args!(
                "{}, pods {pods}, host {host}, outside {outside}",
                kind.name()
            );
            self.add(service, format_args!("frontend {socket}"), fact);
        })?;
        stores.addresses.read(&mut |address, role| {
            self.add(
                nobody,
                format_args!("address {}", address.ip()),
                words!(role),
            );
        })?;
        stores.targets.read(&mut |socket, target| {
            self.add(nobody, format_args!("target {socket}"), words!(target));
        })?;
        stores.nodes.read(&mut |address, _| {
            self.add(nobody, format_args!("node {}", address.ip()), PRESENT);
        })
    }

    fn read_ports(&mut self, stores: &PortStores) -> Result<()> {
        stores
            .names
            .read(&mut |&id, port| self.add_in_family(id, "port", port.protocol))?;
        stores.services.read(&mut |&id, port| {
            let Service {
                cluster_set,
                local_set,
                ..
            } = port;
            self.add_in_family(
                id,
                "sets",
                format_args!("{cluster_set} in the cluster's, {local_set} in the local"),
            );
            self.add_in_family(id, "algorithm", port.algorithm.name());
            if !port.traits.is_empty() {
                self.add_in_family(id, "traits", words!(port.traits));
            }
            if port.affinity > 0 {
                self.add_in_family(id, "affinity", format_args!("{} ms", port.affinity));
            }
        })?;
        stores.endpoints.read(&mut |key, member| {
            self.add_member("endpoint", key, words!(member.state));
            if member.weight != EndpointStatus::DEFAULT_WEIGHT {
                self.add_member("weight of", key, member.weight);
            }
        })?;
        stores
            .homes
            .read(&mut |member, home| self.add_member("node of", member, home.ip()))?;
        stores
            .loads
            .read(&mut |member, _| self.add_member("load of", member, PRESENT))?;
        stores.ranges.read(&mut |range, _| {
            let before = u32::BITS + if range.address.is_v4() { 96 } else { 0 };
            let (ip, prefix) = (range.address.ip(), range.prefix_bits.saturating_sub(before));
            self.add(
                range.service,
                format_args!("source range {ip}/{prefix}"),
                PRESENT,
            );
        })
    }

    fn read_lists(&mut self, stores: &PortStores) -> Result<()> {
        let (ports, backends) = (entries(&*stores.services)?, entries(&*stores.backends)?);
        let current = |slot: &Slot| {
            ports
                .get(&slot.service)
                .filter(|it| it.generation == slot.generation)
        };
        for (slot, backend) in &backends {
            let set = match current(slot) {
                Some(port) if slot.index < port.cluster_set => "in the cluster's set",
                Some(port) if slot.index - port.cluster_set < port.local_set => "in the local set",
                _ => "left over",
            };
            self.add(
                slot.service,
                format_args!("backend {}", backend.addr()),
                set,
            );
        }
        // A table gives places, so it means the same only with the same list.
        let mut digests = BTreeMap::<_, u64>::new();
        stores.maglev.read(&mut |slot, page| {
            let mut hasher = DefaultHasher::new();
            (current(slot).is_some(), slot.index, page.places).hash(&mut hasher);
            *digests.entry(slot.service).or_default() ^= hasher.finish();
        })?;
        for (slot, backend) in &backends {
            if let Some(digest) = digests.get_mut(&slot.service) {
                let mut hasher = DefaultHasher::new();
                (slot.index, backend).hash(&mut hasher);
                *digest ^= hasher.finish();
            }
        }
        for (id, digest) in digests {
            self.add_in_family(id, "Maglev table", format_args!("{digest:016x}"));
        }
        Ok(())
    }
}
