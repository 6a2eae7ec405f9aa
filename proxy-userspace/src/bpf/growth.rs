//! The maps that grow with the cluster.
//!
//! The kernel allocates a hash map's buckets when it makes the map. So those that may hold every
//! endpoint start small, and the programs reach each through an array of one map, its *reference*.
//! A full map is copied into a larger one, and one write to the reference switches all programs.

use std::{
    os::fd::{AsFd, AsRawFd as _},
    path::{Path, PathBuf},
    sync::{Arc, PoisonError, RwLock},
};

use anyhow::{Context as _, Result};
use aya::maps::MapData;
use tracing::info;

use super::{pins, programs::lean_object, syscall, table::Table};

const FACTOR: u32 = 8;
const MOST_ENDPOINTS: u32 = 1 << 19;

/// Each map's name, its reference's, and the size that it may reach.
pub const GROWING: [(&str, &str, u32); 6] = [
    ("backends", "backends_ref", MOST_ENDPOINTS),
    ("endpoints", "endpoints_ref", MOST_ENDPOINTS),
    ("targets", "targets_ref", MOST_ENDPOINTS),
    // A table has fewer pages than backends, so this is never full before `backends` is.
    ("maglev", "maglev_ref", MOST_ENDPOINTS),
    ("homes", "homes_ref", MOST_ENDPOINTS / 2),
    ("loads", "loads_ref", MOST_ENDPOINTS / 2),
];

/// The map that has a name at present.
pub struct Current {
    name: &'static str,
    map: RwLock<Arc<MapData>>,
    /// It takes a map's descriptor, and gives that map's ID.
    reference: Option<Table<u32, u32>>,
    /// The most entries that this map or any successor takes.
    pub limit: u32,
}

impl Current {
    pub fn new(folder: &Path, name: &'static str, map: MapData) -> Result<Self> {
        // Layout 2 has maps of these names, but no references.
        let growing = (GROWING.into_iter()).find(|it| it.0 == name && folder.join(it.1).exists());
        let (reference, limit) = match growing {
            Some((_, reference, limit)) => (Some(Table::open_in(folder, reference)?), limit),
            None => (None, map.info()?.max_entries()),
        };
        Ok(Self {
            name,
            map: RwLock::new(map.into()),
            reference,
            limit,
        })
    }

    pub fn get(&self) -> Arc<MapData> {
        (self.map.read().unwrap_or_else(PoisonError::into_inner)).clone()
    }

    /// Has the programs use the map, if they do not yet.
    pub fn publish(&self) -> Result<()> {
        self.refer_to(&self.map.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The kernel returns once no program is in the former map any more.
    fn refer_to(&self, map: &MapData) -> Result<()> {
        match &self.reference {
            Some(reference) if reference.get(&0)? != Some(map.info()?.id()) => {
                reference.put(&0, map.fd().as_fd().as_raw_fd().cast_unsigned())
            }
            _ => Ok(()),
        }
    }

    /// Pins the map again if it has been unpinned, and then returns the path.
    pub fn repin(&self) -> Result<Option<PathBuf>> {
        let map = self.map.read().unwrap_or_else(PoisonError::into_inner);
        let pin = pins::maps().join(self.name);
        if pin.exists() {
            return Ok(None);
        }
        (map.pin(&pin)).with_context(|| format!("pinning {}", pin.display()))?;
        Ok(Some(pin))
    }

    /// An empty map of the next size, unless this one has the last.
    pub fn larger(&self) -> Result<Option<MapData>> {
        let size = self.get().info()?.max_entries();
        let larger = (size < self.limit).then(|| size.saturating_mul(FACTOR).min(self.limit));
        larger.map(|size| create(self.name, size)).transpose()
    }

    /// Both maps have the same entries, so an agent that finds either one pinned can go on from it.
    pub fn replace(&self, successor: Arc<MapData>) -> Result<()> {
        let mut map = self.map.write().unwrap_or_else(PoisonError::into_inner);
        self.refer_to(&successor)?;
        *map = successor;
        let (name, size) = (self.name, map.info()?.max_entries());
        info!("map {name} has grown to room for {size} entries");
        pins::replace(&pins::maps().join(name), |draft| Ok(map.pin(draft)?))
    }
}

/// The map gets its types from the object, so that `bpftool` goes on printing named fields.
fn create(name: &str, size: u32) -> Result<MapData> {
    let mut object = aya_obj::Object::parse(&lean_object())?;
    let types = match aya::features().btf() {
        Some(features) => object.fixup_and_sanitize_btf(features)?,
        None => None,
    };
    let types = types
        .map(|it| syscall::load_btf(&it.to_bytes()))
        .transpose()?;
    let mut map = object.maps.remove(name).context("no such map")?;
    map.set_max_entries(size);
    Ok(MapData::create(map, name, types.as_ref().map(AsFd::as_fd))?)
}
