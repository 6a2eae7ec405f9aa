//! A copy of a map that records a change only once the kernel has accepted it.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash as _, Hasher as _},
    mem,
    ops::RangeBounds,
    sync::Arc,
};

use anyhow::Result;
use bytemuck::Pod;
use proxy_common::{
    balance::MaglevPage,
    net::{Address, Socket},
    node::AddressRole,
    service::{EndpointState, Frontend, Member, Range, Service, ServiceId, ServiceName, Slot},
};
use tokio::sync::Notify;

use crate::kernel::{maps::Maps, table::Table};

/// A pinned map, or a stand-in that fails on purpose.
pub trait Store<K, V> {
    fn read(&self, visit: &mut dyn FnMut(&K, &V)) -> Result<()>;
    fn write(&self, key: &K, value: Option<V>) -> Result<()>;
}

impl<K: Pod + Ord, V: Pod> Store<K, V> for Table<K, V> {
    fn read(&self, visit: &mut dyn FnMut(&K, &V)) -> Result<()> {
        self.scan(|key, value| {
            visit(key, value);
            Ok(())
        })
    }

    fn write(&self, key: &K, value: Option<V>) -> Result<()> {
        match value {
            Some(value) => self.put(key, value),
            None => self.remove(key).map(drop),
        }
    }
}

/// A store that somebody else watches.
struct Signalling<S>(S, Arc<Notify>);

impl<K, V, S: Store<K, V>> Store<K, V> for Signalling<S> {
    fn read(&self, visit: &mut dyn FnMut(&K, &V)) -> Result<()> {
        self.0.read(visit)
    }

    fn write(&self, key: &K, value: Option<V>) -> Result<()> {
        self.0.write(key, value).inspect(|()| self.1.notify_one())
    }
}

/// The maps that only the reconciler writes.
pub struct Stores {
    pub frontends: Box<dyn Store<Socket, Frontend>>,
    pub addresses: Box<dyn Store<Address, AddressRole>>,
    pub targets: Box<dyn Store<Socket, u8>>,
    pub nodes: Box<dyn Store<Address, u8>>,
    pub ports: PortStores,
}

pub struct PortStores {
    pub names: Box<dyn Store<ServiceId, ServiceName>>,
    pub services: Box<dyn Store<ServiceId, Service>>,
    pub backends: Box<dyn Store<Slot, Socket>>,
    pub endpoints: Box<dyn Store<Member, EndpointState>>,
    pub ranges: Box<dyn Store<Range, u8>>,
    pub maglev: Box<dyn Store<Slot, MaglevPage>>,
    pub turns: Box<dyn Store<ServiceId, [u32; 2]>>,
    pub loads: Box<dyn Store<Member, i32>>,
    pub homes: Box<dyn Store<Member, Address>>,
}

impl From<&Maps> for Stores {
    fn from(maps: &Maps) -> Self {
        Self {
            frontends: Box::new(Signalling(
                maps.frontends.clone(),
                maps.frontends_changed.clone(),
            )),
            addresses: Box::new(maps.addresses.clone()),
            targets: Box::new(maps.targets.clone()),
            nodes: Box::new(maps.nodes.clone()),
            ports: PortStores {
                names: Box::new(maps.service_names.clone()),
                services: Box::new(maps.services.clone()),
                backends: Box::new(maps.backends.clone()),
                endpoints: Box::new(maps.endpoints.clone()),
                ranges: Box::new(maps.ranges.clone()),
                maglev: Box::new(maps.maglev.clone()),
                turns: Box::new(maps.turns.clone()),
                loads: Box::new(maps.loads.clone()),
                homes: Box::new(maps.homes.clone()),
            },
        }
    }
}

/// What a mirror keeps of a value. Values with equal summaries need no write.
pub trait Summary<V>: PartialEq {
    fn of(value: &V) -> Self;
}

impl<V: Copy + PartialEq> Summary<V> for V {
    fn of(value: &V) -> Self {
        *value
    }
}

/// For a value that is too large to keep.
#[derive(PartialEq)]
pub struct Digest(u64);

impl Summary<MaglevPage> for Digest {
    fn of(page: &MaglevPage) -> Self {
        let mut hasher = DefaultHasher::new();
        page.places.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// For a value that the programs count in. An entry that is there is never written again.
#[derive(PartialEq)]
pub struct Presence;

impl Summary<[u32; 2]> for Presence {
    fn of(_: &[u32; 2]) -> Self {
        Self
    }
}

impl Summary<i32> for Presence {
    fn of(_: &i32) -> Self {
        Self
    }
}

pub struct Mirror<K, V, Kept = V> {
    store: Box<dyn Store<K, V>>,
    entries: BTreeMap<K, Kept>,
    written: u64,
}

impl<K: Copy + Ord, V: Copy, Kept: Summary<V>> Mirror<K, V, Kept> {
    pub fn adopt(store: Box<dyn Store<K, V>>) -> Result<Self> {
        let mut entries = Vec::new();
        store.read(&mut |key, value| entries.push((*key, Kept::of(value))))?;
        Ok(Self {
            entries: entries.into_iter().collect(),
            store,
            written: 0,
        })
    }

    pub fn entries(&self) -> &BTreeMap<K, Kept> {
        &self.entries
    }

    /// Whether `key` has a value, and another than this one.
    pub fn contradicts(&self, key: &K, value: &V) -> bool {
        self.entries
            .get(key)
            .is_some_and(|kept| *kept != Kept::of(value))
    }

    /// Writes or removes an entry, unless it is that way already.
    pub fn set(&mut self, key: K, value: Option<V>) -> Result<()> {
        let kept = value.as_ref().map(Kept::of);
        if self.entries.get(&key) != kept.as_ref() {
            self.store.write(&key, value)?;
            self.written += 1;
            match kept {
                Some(kept) => self.entries.insert(key, kept),
                None => self.entries.remove(&key),
            };
        }
        Ok(())
    }

    /// Within `range`, removes the entries that are not to be kept.
    pub fn retain(&mut self, range: impl RangeBounds<K>, keep: impl Fn(&K) -> bool) -> Result<()> {
        let keys = self.entries.range(range).map(|(key, _)| *key);
        let unwanted: Vec<_> = keys.filter(|key| !keep(key)).collect();
        unwanted.into_iter().try_for_each(|key| self.set(key, None))
    }
}

/// A mirror of any type.
pub trait AnyMirror {
    fn len(&self) -> usize;
    /// How many writes there have been since the last call.
    fn take_written(&mut self) -> u64;
}

impl<K, V, Kept> AnyMirror for Mirror<K, V, Kept> {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn take_written(&mut self) -> u64 {
        mem::take(&mut self.written)
    }
}
