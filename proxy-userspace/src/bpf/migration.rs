//! Changes to maps of another layout or size, while the old programs serve.
//!
//! 1. The maps that will be replaced get a second name, in `former/`.
//! 2. The new set is pinned in `next/`, and changes places with `maps/` in one step.
//! 3. The old programs are made to leave new flows to the kernel path, and their flows are copied.
//! 4. The programs are switched, and what the old ones saw last is merged in.
//! 5. `former/` is removed.
//!
//! An agent that finds `former/` goes on at step 3. For layout 2, whose flows go to conntrack, the
//! agent takes steps 3 and 4 with the help of [`layout2`].

pub mod layout2;
mod merge;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use aya::maps::MapInfo;
use proxy_common::{LAYOUT_VERSION, flow::Mode, node::Settings};
use tracing::{info, warn};

use super::{
    flows::FlowTable,
    maps::{self, Maps},
    pins,
    table::Table,
};

/// What a change of size replaces. The old and the new programs share every other map.
const RESIZED: [&str; 8] = [
    "flows",
    "flows_lru",
    "claims",
    "claims_lru",
    "in_use",
    "fast",
    "settings",
    "layout",
];

pub fn former() -> PathBuf {
    Path::new(pins::ROOT).join("former")
}

pub fn next() -> PathBuf {
    Path::new(pins::ROOT).join("next")
}

/// The maps that an earlier agent has left.
#[derive(Default, PartialEq, Eq)]
pub struct Pinned {
    pub layout: Option<u32>,
    /// Each map's ID and capacity.
    maps: BTreeMap<&'static str, (u32, u32)>,
}

impl Pinned {
    /// Fails for a layout that cannot be carried over.
    pub fn read() -> Result<Self> {
        let Some(layout) = maps::layout_in(&pins::maps())? else {
            return Ok(Self::default());
        };
        ensure!(
            [layout2::VERSION, LAYOUT_VERSION].contains(&layout),
            "the pins under {} have layout {layout}, and this version of Sluice knows only layouts \
             {} to {LAYOUT_VERSION}. They are left as they are, and go on serving: run the version \
             that made them, or end their flows with `sluice cleanup`",
            pins::ROOT,
            layout2::VERSION,
        );
        let maps = Maps::NAMES.iter().filter_map(|&name| {
            let info = MapInfo::from_pin(pins::maps().join(name)).ok()?;
            Some((name, (info.id(), info.max_entries())))
        });
        Ok(Self {
            layout: Some(layout),
            maps: maps.collect(),
        })
    }

    fn is_current(&self) -> bool {
        self.layout == Some(LAYOUT_VERSION)
    }

    fn max_flows(&self) -> Option<u32> {
        self.maps.get("flows").map(|&(_, capacity)| capacity)
    }

    /// `wanted`, unless the records that must be kept would not fit with room to spare.
    pub fn room_for(&self, wanted: u32) -> Result<u32> {
        let Some(present) = self.max_flows().filter(|&present| present > wanted) else {
            return Ok(wanted);
        };
        let live = if self.is_current() {
            FlowTable::open_in(&pins::maps())?.usage()?[0].entries
        } else {
            layout2::Maps::open_in(&pins::maps())?.count_direct_return()?
        };
        if live <= wanted - wanted / 8 {
            return Ok(wanted);
        }
        warn!(
            "--max-flows: {live} flows are alive, so the maps keep room for {present}, not {wanted}"
        );
        Ok(present)
    }

    pub fn must_migrate(&self, max_flows: u32) -> bool {
        self.layout.is_some()
            && (!self.is_current() || self.max_flows().is_some_and(|present| present != max_flows))
    }

    pub fn to_keep(&self, is_migration: bool) -> impl Iterator<Item = &'static str> {
        let all = self.maps.keys().copied();
        all.filter(move |name| {
            if self.is_current() {
                !(is_migration && RESIZED.contains(name))
            } else {
                layout2::UNCHANGED.contains(name)
            }
        })
    }
}

/// A change of maps that has begun.
pub enum Migration {
    Resize(Box<Resize>),
    FromLayout2(Box<layout2::Maps>),
}

impl Migration {
    /// Steps 1 and 2. `pin_maps` pins the new set in a folder.
    pub fn begin(found: &Pinned, pin_maps: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        pins::remove_folder(&next())?;
        pin_maps(&next())?;
        if found.is_current() {
            let settings = settings_in(&pins::maps())?.get(&0)?.unwrap_or_default();
            settings_in(&next())?.put(&0, settings)?;
        }
        maps::seal(&next())?;
        if is_unfinished() {
            // Some devices may have the programs of the maps that are about to be unpinned.
            Resize::between(&pins::maps(), &next())?.before_switching()?;
        } else {
            pins::remove_folder(&former())?;
            pins::create_folder(&former())?;
            // `layout` comes last, since it marks a whole set.
            let replaced = if found.is_current() {
                [&FlowTable::YOUNG[..], &RESIZED].concat()
            } else {
                layout2::READ.into()
            };
            for name in replaced {
                fs::hard_link(pins::maps().join(name), former().join(name))
                    .with_context(|| format!("keeping map {name} for the migration"))?;
            }
        }
        pins::exchange(&next(), &pins::maps()).context("putting the new maps in place")
    }

    pub fn resume() -> Result<Option<Self>> {
        pins::remove_folder(&next())?;
        if !is_unfinished() {
            return pins::remove_folder(&former()).map(|()| None);
        }
        Ok(Some(match maps::layout_in(&former())? {
            Some(layout2::VERSION) => Self::FromLayout2(layout2::Maps::open_in(&former())?.into()),
            _ => Self::Resize(Resize::between(&former(), &pins::maps())?.into()),
        }))
    }

    /// Step 5.
    pub fn finish(room: u32) -> Result<()> {
        pins::remove(&former().join("layout"))?;
        pins::remove_folder(&former())?;
        info!("carried the flows over to layout {LAYOUT_VERSION}, with room for {room}");
        Ok(())
    }
}

fn is_unfinished() -> bool {
    let identity = |folder: PathBuf| Some(fs::metadata(folder.join("layout")).ok()?.ino());
    identity(former()).is_some_and(|former| Some(former) != identity(pins::maps()))
}

fn settings_in(folder: &Path) -> Result<Table<u32, Settings>> {
    Table::open_in(folder, "settings")
}

/// The fast path's entries are not copied. Their flows take the kernel path, and earn new ones.
pub struct Resize {
    from: FlowTable,
    old_settings: Table<u32, Settings>,
    to: FlowTable,
}

impl Resize {
    fn between(from: &Path, to: &Path) -> Result<Self> {
        Ok(Self {
            from: FlowTable::open_in(from)?,
            old_settings: settings_in(from)?,
            to: FlowTable::open_in(to)?,
        })
    }

    /// Step 3.
    pub fn before_switching(&self) -> Result<()> {
        let settings = self.old_settings.get(&0)?.unwrap_or_default();
        self.old_settings.put(
            &0,
            Settings {
                is_frozen: 1,
                ..settings
            },
        )?;
        self.copy()
    }

    /// Merges the old records into the new.
    pub fn copy(&self) -> Result<()> {
        let (mut lost, mut cause) = (0_u32, None);
        self.from.scan(|key, old| {
            // Both sets of programs have the same table of those.
            if old.mode.contains(Mode::YOUNG) {
                self.to.announce(key, old);
                return Ok(());
            }
            let known = self
                .to
                .find(key)?
                .filter(|it| !it.mode.contains(Mode::YOUNG));
            if let Some(flow) = known.map_or(Some(*old), |known| merge::merged(old, &known))
                && let Err(error) = self.to.insert(key, &flow)
            {
                (lost, cause) = (lost + 1, Some(error));
            }
            Ok(())
        })?;
        if let Some(cause) = cause {
            warn!("{lost} flows are not carried over: {cause:#}");
        }
        Ok(())
    }
}
