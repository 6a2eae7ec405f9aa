//! The pinned maps, by name and type.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    thread,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use aya::maps::{Map, MapData, PerCpuArray};
use proxy_common::{
    LAYOUT_VERSION,
    balance::MaglevPage,
    counter::Counter,
    fast::FastEntry,
    net::{Address, Datagram, DatagramKey, L4Addr, Tuple},
    node::{AddressRole, Attachment, Device, Settings},
    service::{
        BackendKey, EndpointStatus, Frontend, Range, Service, ServiceId, ServiceName, Slot, Target,
    },
};

use super::{
    filter::Filter,
    flows::FlowTable,
    growth::Current,
    pins,
    table::{Table, Usage},
};

macro_rules! maps {
    ($($name:ident: $key:ty => $value:ty,)+) => {
        pub struct Maps {
            $(pub $name: Table<$key, $value>,)+
            pub flows: FlowTable,
            pub ct_filter: Filter,
            pub fast_filter: Filter,
            /// Several threads change the settings, each by reading and writing them whole.
            settings: Mutex<Table<u32, Settings>>,
            counters: PerCpuArray<MapData, u64>,
        }

        impl Maps {
            pub const NAMES: &[&str] = &[
                $(stringify!($name),)+
                "flows", "flows_lru", "claims", "claims_lru", "in_use", "young_buckets", "young_flows",
                "ct_filter", "fast_filter", "requests",
                "layout", "settings", "counters", "listeners", "tallies", "events",
                "backends_ref", "endpoints_ref", "targets_ref", "maglev_ref", "homes_ref", "loads_ref",
            ];

            /// Opens the maps that an agent has pinned.
            pub fn open() -> Result<Self> {
                ensure!(pinned_layout()?.is_some(), "Sluice is not installed on this node");
                let counters = MapData::from_pin(pins::maps().join("counters"))?;
                Ok(Self {
                    $($name: Table::open(stringify!($name))?,)+
                    flows: FlowTable::open_in(&pins::maps())?,
                    ct_filter: Filter::open("ct_filter")?,
                    fast_filter: Filter::open("fast_filter")?,
                    settings: Mutex::new(Table::open("settings")?),
                    counters: Map::PerCpuArray(counters).try_into()?,
                })
            }

            /// Opens maps that this process has just made and pinned.
            pub fn open_new() -> Result<Self> {
                let mut maps = Self::open()?;
                $(maps.$name.is_new = true;)+
                Ok(maps)
            }

            pub fn usage(&self) -> Result<Vec<Usage>> {
                Ok([$(self.$name.usage()?),+].into_iter().chain(self.flows.usage()?).collect())
            }
        }
    };
}

maps! {
    frontends: L4Addr => Frontend,
    services: ServiceId => Service,
    service_names: ServiceId => ServiceName,
    backends: Slot => L4Addr,
    endpoints: BackendKey => EndpointStatus,
    targets: L4Addr => Target,
    ranges: Range => u8,
    maglev: Slot => MaglevPage,
    loads: BackendKey => i32,
    homes: BackendKey => Address,
    nodes: Address => u8,
    addresses: Address => AddressRole,
    devices: u32 => Device,
    attachments: u32 => Attachment,
    surveyed: u32 => u8,
    fast: Tuple => FastEntry,
    fragments: DatagramKey => Datagram,
}

impl Maps {
    pub fn are_new(&self) -> bool {
        self.frontends.is_new
    }

    fn growing(&self) -> [&Current; 6] {
        [
            &self.backends.map,
            &self.endpoints.map,
            &self.targets.map,
            &self.maglev.map,
            &self.homes.map,
            &self.loads.map,
        ]
    }

    /// Leads the programs to the maps that grow. Call it before any program is attached.
    pub fn publish(&self) -> Result<()> {
        // Each waits for an RCU grace period, and side by side they wait for the same one.
        thread::scope(|scope| {
            let threads = self.growing().map(|map| scope.spawn(|| map.publish()));
            (threads.into_iter())
                .try_for_each(|it| it.join().unwrap_or_else(|_| Err(anyhow!("it panicked"))))
        })
    }

    /// Pins again the growing maps that have been unpinned, and returns the paths.
    pub(super) fn repin(&self) -> Result<Vec<PathBuf>> {
        let pins = self.growing().into_iter().map(Current::repin);
        pins.filter_map(Result::transpose).collect()
    }

    pub fn settings(&self) -> Result<Settings> {
        let table = self.settings.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(table.get(&0)?.unwrap_or_default())
    }

    pub fn change_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let table = self.settings.lock().unwrap_or_else(PoisonError::into_inner);
        let mut settings = table.get(&0)?.unwrap_or_default();
        let had_fast_path = settings.has_fast_path();
        change(&mut settings);
        table.put(&0, settings)?;
        if had_fast_path && !settings.has_fast_path() {
            // The programs no longer update these, so a connection could look stuck for good.
            self.fast.scan(|key, _| self.fast.remove(key).map(drop))?;
        }
        Ok(())
    }

    /// Has the programs look again at each flow's backend, and netfilter at each UDP flow.
    pub fn new_service_epoch(&self) -> Result<()> {
        self.change_settings(|it| it.epochs.services = it.epochs.services.wrapping_add(1))
    }

    /// Has the programs forget every next hop.
    pub fn new_route_epoch(&self) -> Result<()> {
        self.change_settings(|it| it.epochs.routes = it.epochs.routes.wrapping_add(1))
    }

    /// What the programs have counted. The nftables table counts too.
    pub fn count(&self, counter: Counter) -> Result<u64> {
        Ok(self.counters.get(&(counter as u32), 0)?.iter().sum())
    }
}

/// The layout version, if a complete set of maps is pinned. Fails for a version that is not ours.
pub fn pinned_layout() -> Result<Option<u32>> {
    match layout_in(&pins::maps())? {
        Some(other) if other != LAYOUT_VERSION => bail!(
            "the pins under {} have layout {other}, and this version of Sluice reads only layout \
             {LAYOUT_VERSION}: use the running agent's",
            pins::ROOT,
        ),
        layout => Ok(layout),
    }
}

/// The layout version, if `folder` has a complete set of maps.
pub fn layout_in(folder: &Path) -> Result<Option<u32>> {
    match folder.join("layout").try_exists() {
        Ok(false) => return Ok(None),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("{} may only be read as root", pins::ROOT);
        }
        _ => {}
    }
    let layout = Table::<u32, u32>::open_in(folder, "layout")?.get(&0)?;
    Ok(layout.filter(|&layout| layout != 0))
}

/// Marks the maps in `folder` as complete.
pub fn seal(folder: &Path) -> Result<()> {
    let layout = Table::<u32, u32>::open_in(folder, "layout")?;
    layout
        .put(&0, LAYOUT_VERSION)
        .context("recording the layout version")
}
