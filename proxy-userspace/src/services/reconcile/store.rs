//! The maps that the reconciler writes, behind a trait that memory can implement too.

use anyhow::Result;
use proxy_common::{
    balance::MaglevPage,
    net::{Address, L4Addr},
    node::AddressRole,
    service::{
        BackendKey, EndpointStatus, Frontend, Range, Service, ServiceId, ServiceName, Slot, Target,
    },
};

use super::write_behind::WriteBehind;
use crate::bpf::maps::Maps;

/// How many entries of a batch are done, in order, and why the next is not.
pub type Progress = (usize, Result<()>);

pub trait Store<K, V> {
    fn name(&self) -> &'static str;
    /// Whether it is known to have nothing from an earlier agent.
    fn is_new(&self) -> bool {
        false
    }
    fn capacity(&self) -> usize {
        usize::MAX
    }
    fn read(&self, visit: &mut dyn FnMut(&K, &V)) -> Result<()>;
    fn put(&self, keys: &[K], values: &[V]) -> Progress;
    fn remove(&self, keys: &[K]) -> Progress;
}

/// The maps that only the reconciler writes.
pub struct Stores {
    pub frontends: Box<dyn Store<L4Addr, Frontend>>,
    pub addresses: Box<dyn Store<Address, AddressRole>>,
    pub targets: Box<dyn Store<L4Addr, Target>>,
    pub nodes: Box<dyn Store<Address, u8>>,
    pub ports: PortStores,
}

pub struct PortStores {
    pub names: Box<dyn Store<ServiceId, ServiceName>>,
    pub services: Box<dyn Store<ServiceId, Service>>,
    pub backends: Box<dyn Store<Slot, L4Addr>>,
    pub endpoints: Box<dyn Store<BackendKey, EndpointStatus>>,
    pub ranges: Box<dyn Store<Range, u8>>,
    pub maglev: Box<dyn Store<Slot, MaglevPage>>,
    pub loads: Box<dyn Store<BackendKey, i32>>,
    pub homes: Box<dyn Store<BackendKey, Address>>,
}

impl From<&Maps> for Stores {
    fn from(maps: &Maps) -> Self {
        Self::behind(maps, &WriteBehind::default())
    }
}

impl Stores {
    pub fn behind(maps: &Maps, writes: &WriteBehind) -> Self {
        Self {
            frontends: writes.of(&maps.frontends),
            addresses: writes.of(&maps.addresses),
            targets: writes.of(&maps.targets),
            nodes: writes.of(&maps.nodes),
            ports: PortStores {
                names: writes.of(&maps.service_names),
                services: writes.of(&maps.services),
                backends: writes.of(&maps.backends),
                endpoints: writes.of(&maps.endpoints),
                ranges: writes.of(&maps.ranges),
                maglev: writes.of(&maps.maglev),
                loads: writes.of(&maps.loads),
                homes: writes.of(&maps.homes),
            },
        }
    }
}
