//! Every object that matters, and which Services a change of them touches.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use foldhash::fast::RandomState;
use ipnet::IpNet;

use super::{
    Name,
    node::Node,
    peer::{Peer, Peers},
    service::Service,
    silence::Silent,
    slice::{Slice, Trigger},
};

#[derive(Clone, Debug)]
pub enum Update<T> {
    /// All there is of this kind. It takes the place of what was known.
    Listed(BTreeMap<Name, T>),
    /// The same, but the objects of these names could not be read, and stay as they were known.
    ListedBut(BTreeMap<Name, T>, Vec<Name>),
    /// With `None`, the object is gone, or now to be ignored.
    Changed(Name, Option<T>),
}

#[derive(Clone, Debug)]
pub enum Change {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Node(Update<Node>),
    ServiceCidrs(Update<Vec<IpNet>>),
    Peers(Update<Peer>),
    /// What was known of them is no longer kept current.
    PeersUnwatched,
}

/// How many objects really changed.
#[derive(Debug, Default)]
pub struct ChangeCounts {
    pub services: u64,
    pub slices: u64,
    pub triggers: Vec<Trigger>,
}

/// A cluster of which some list is still to come. It cannot be planned from, since a Service whose
/// slices have not arrived would look like one that has no endpoints.
pub struct Listing {
    cluster: Cluster,
    listed: [bool; 4],
}

pub enum Progress {
    Listing(Listing),
    Complete(Cluster),
}

impl Listing {
    /// The cluster that `changes` describe, if they have every list.
    pub fn complete(changes: impl IntoIterator<Item = Change>) -> Option<Cluster> {
        let mut listing = Self::default();
        for change in changes {
            match listing.apply(change) {
                Progress::Listing(partial) => listing = partial,
                Progress::Complete(cluster) => return Some(cluster),
            }
        }
        None
    }

    pub fn apply(mut self, change: Change) -> Progress {
        match &change {
            Change::Services(update) => self.listed[0] |= update.is_list(),
            Change::Slices(update) => self.listed[1] |= update.is_list(),
            Change::Node(update) => self.listed[2] |= update.is_list(),
            Change::ServiceCidrs(update) => self.listed[3] |= update.is_list(),
            _ => {}
        }
        self.cluster.apply(change, &mut BTreeSet::new());
        if self.listed.contains(&false) {
            Progress::Listing(self)
        } else {
            Progress::Complete(self.cluster)
        }
    }
}

/// Comes only from a complete [`Listing`].
pub struct Cluster {
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    slices_by_service: HashMap<Name, Vec<Name>, RandomState>,
    /// This node's, or none.
    nodes: BTreeMap<Name, Node>,
    service_cidrs: BTreeMap<Name, Vec<IpNet>>,
    /// Only while they are watched, and only once they have all been listed.
    peers: Option<Peers>,
    /// Goes up with each real change of them.
    peers_version: u64,
    /// The Services with direct server return, whose plans depend on the peers.
    direct: BTreeSet<Name>,
    silent: Silent,
}

impl Default for Listing {
    fn default() -> Self {
        Self {
            cluster: Cluster {
                services: BTreeMap::new(),
                slices: BTreeMap::new(),
                slices_by_service: HashMap::default(),
                nodes: BTreeMap::new(),
                service_cidrs: BTreeMap::new(),
                peers: None,
                peers_version: 0,
                direct: BTreeSet::new(),
                silent: Silent::new(),
            },
            listed: [false; 4],
        }
    }
}

impl Cluster {
    /// Adds to `touched` the Services whose plans may have changed.
    pub fn apply(&mut self, change: Change, touched: &mut BTreeSet<Name>) -> ChangeCounts {
        let mut counts = ChangeCounts::default();
        match change {
            Change::Services(update) => update.apply(&mut self.services, |name, _, new| {
                counts.services += 1;
                if new.is_some_and(Service::returns_directly) {
                    self.direct.insert(name.clone());
                } else {
                    self.direct.remove(name);
                }
                touched.insert(name.clone());
            }),
            Change::Slices(update) => update.apply(&mut self.slices, |name, old, new| {
                counts.slices += 1;
                let [before, trigger] = [old, new].map(|slice| slice?.trigger);
                counts
                    .triggers
                    .extend(trigger.filter(|_| trigger != before));
                let [from, to] = [old, new].map(|slice| Some(&slice?.service));
                if from != to {
                    refile(&mut self.slices_by_service, name, from, to);
                }
                touched.extend(
                    old.into_iter()
                        .chain(new)
                        .map(|slice| slice.service.clone()),
                );
            }),
            Change::Node(update) => update.apply(&mut self.nodes, |_, _, _| {}),
            Change::ServiceCidrs(update) => update.apply(&mut self.service_cidrs, |_, _, _| {}),
            Change::Peers(update) => {
                let mut has_changed = self.peers.is_none();
                if self.peers.is_some() || update.is_list() {
                    update.apply(self.peers.get_or_insert_default(), |_, _, _| {
                        has_changed = true;
                    });
                }
                if has_changed {
                    self.peers_version += 1;
                    touched.extend(self.direct.iter().cloned());
                }
            }
            Change::PeersUnwatched => self.peers = None,
        }
        counts
    }

    /// Adds to `touched` the Services of the backends that have fallen silent, or answer again.
    pub fn set_silent(&mut self, silent: Silent, touched: &mut BTreeSet<Name>) {
        let changed: BTreeSet<_> = (self.silent.keys().chain(silent.keys()))
            .filter(|backend| self.silent.get(backend) != silent.get(backend))
            .map(|backend| backend.address.ip())
            .collect();
        if !changed.is_empty() {
            let is_touched = |it: &&Slice| it.endpoints.iter().any(|it| changed.contains(&it.ip));
            let slices = self.slices.values().filter(is_touched);
            touched.extend(slices.map(|slice| slice.service.clone()));
        }
        self.silent = silent;
    }

    pub fn silent(&self) -> &Silent {
        &self.silent
    }

    /// Counts every object as changed.
    pub fn counts(&self) -> ChangeCounts {
        ChangeCounts {
            services: self.services.len() as u64,
            slices: self.slices.len() as u64,
            triggers: self
                .slices
                .values()
                .filter_map(|slice| slice.trigger)
                .collect(),
        }
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name)
    }

    pub fn service_names(&self) -> impl Iterator<Item = &Name> {
        self.services.keys()
    }

    pub fn service_at(&self, cluster_ip: IpAddr) -> Option<&Name> {
        let mut services = self.services.iter();
        Some(
            services
                .find(|(_, it)| it.cluster_ips.contains(&cluster_ip))?
                .0,
        )
    }

    pub fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        let names = self.slices_by_service.get(service).into_iter().flatten();
        names.filter_map(|name| self.slices.get(name)).collect()
    }

    pub fn node(&self) -> Option<&Node> {
        self.nodes.values().next()
    }

    pub fn peers(&self) -> Option<&Peers> {
        self.peers.as_ref()
    }

    pub fn peers_version(&self) -> u64 {
        self.peers_version
    }

    pub fn has_direct_return(&self) -> bool {
        !self.direct.is_empty()
    }

    pub fn service_cidrs(&self) -> Vec<IpNet> {
        self.service_cidrs.values().flatten().copied().collect()
    }
}

/// Moves a slice's name from one Service's list to another's.
fn refile(
    index: &mut HashMap<Name, Vec<Name>, RandomState>,
    slice: &Name,
    from: Option<&Name>,
    to: Option<&Name>,
) {
    if let Some(service) = from
        && let Some(slices) = index.get_mut(service)
    {
        slices.retain(|other| other != slice);
        if slices.is_empty() {
            index.remove(service);
        }
    }
    if let Some(service) = to {
        let slices = index.entry(service.clone());
        slices
            .or_insert_with(|| Vec::with_capacity(1))
            .push(slice.clone());
    }
}

impl<T: Clone + PartialEq> Update<T> {
    fn is_list(&self) -> bool {
        !matches!(self, Self::Changed(..))
    }

    /// Tells `on_change` the old and the new form of each object that differs.
    fn apply(
        self,
        known: &mut BTreeMap<Name, T>,
        mut on_change: impl FnMut(&Name, Option<&T>, Option<&T>),
    ) {
        let mut compare = |name: &Name, old: Option<&T>, new: Option<&T>| {
            if old != new {
                on_change(name, old, new);
            }
        };
        match self {
            Self::Listed(all) => {
                for (name, old) in known.iter().filter(|(name, _)| !all.contains_key(name)) {
                    compare(name, Some(old), None);
                }
                for (name, new) in &all {
                    compare(name, known.get(name), Some(new));
                }
                *known = all;
            }
            Self::ListedBut(mut all, unread) => {
                let kept = unread.iter().filter_map(|name| known.get_key_value(name));
                all.extend(kept.map(|(name, old)| (name.clone(), old.clone())));
                Self::Listed(all).apply(known, on_change);
            }
            Self::Changed(name, new) => {
                compare(&name, known.get(&name), new.as_ref());
                match new {
                    Some(new) => known.insert(name, new),
                    None => known.remove(&name),
                };
            }
        }
    }
}
