//! A copy of a map that records a change only once the kernel has accepted it.

use std::{collections::BTreeMap, mem, ops::RangeBounds, sync::Arc};

use anyhow::Result;
use bytemuck::Pod;
use proxy_common::{
    net::{Address, Socket},
    node::AddressRole,
    service::{EndpointState, Frontend, Member, Range, Service, ServiceId, ServiceName, Slot},
};
use tokio::sync::Notify;

use crate::kernel::{maps::Maps, table::Table};

/// A pinned map, or a stand-in that fails on purpose.
pub trait Store<K, V> {
    fn read(&self) -> Result<BTreeMap<K, V>>;
    fn write(&self, key: &K, value: Option<V>) -> Result<()>;
}

impl<K: Pod + Ord, V: Pod> Store<K, V> for Table<K, V> {
    fn read(&self) -> Result<BTreeMap<K, V>> {
        self.entries()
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
    fn read(&self) -> Result<BTreeMap<K, V>> {
        self.0.read()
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
    pub ports: PortStores,
}

pub struct PortStores {
    pub names: Box<dyn Store<ServiceId, ServiceName>>,
    pub services: Box<dyn Store<ServiceId, Service>>,
    pub backends: Box<dyn Store<Slot, Socket>>,
    pub endpoints: Box<dyn Store<Member, EndpointState>>,
    pub ranges: Box<dyn Store<Range, u8>>,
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
            ports: PortStores {
                names: Box::new(maps.service_names.clone()),
                services: Box::new(maps.services.clone()),
                backends: Box::new(maps.backends.clone()),
                endpoints: Box::new(maps.endpoints.clone()),
                ranges: Box::new(maps.ranges.clone()),
            },
        }
    }
}

pub struct Mirror<K, V> {
    store: Box<dyn Store<K, V>>,
    entries: BTreeMap<K, V>,
    written: u64,
}

impl<K: Copy + Ord, V: Copy + PartialEq> Mirror<K, V> {
    pub fn adopt(store: Box<dyn Store<K, V>>) -> Result<Self> {
        Ok(Self {
            entries: store.read()?,
            store,
            written: 0,
        })
    }

    pub fn entries(&self) -> &BTreeMap<K, V> {
        &self.entries
    }

    /// Writes or removes an entry, unless it is that way already.
    pub fn set(&mut self, key: K, value: Option<V>) -> Result<()> {
        if self.entries.get(&key) != value.as_ref() {
            self.store.write(&key, value)?;
            self.written += 1;
            match value {
                Some(value) => self.entries.insert(key, value),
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

    /// How many writes there have been since the last call.
    pub fn take_written(&mut self) -> u64 {
        mem::take(&mut self.written)
    }
}
