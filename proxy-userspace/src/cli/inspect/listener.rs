//! Makes the programs report for as long as a command listens, and five seconds more.

use std::{
    fs,
    os::unix::fs::MetadataExt as _,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use aya::maps::MapData;
use proxy_common::observe::Lease;

use crate::{
    bpf,
    bpf::{pins, table::Table},
};

const RENEWAL: Duration = Duration::from_millis(500);

pub struct Listener {
    leases: Table<u32, Lease>,
    index: u32,
    /// An upgrade may put other maps in the place of those that are open.
    pin: Option<u64>,
}

impl Listener {
    pub fn start(index: u32) -> Result<Self> {
        let listener = Self {
            pin: pin("listeners"),
            leases: Table::open("listeners")?,
            index,
        };
        listener.wait(Duration::ZERO).map(|()| listener)
    }

    pub fn wait(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            ensure!(
                pin("listeners") == self.pin,
                "the maps have been replaced or removed: run the command again"
            );
            let renewed_at = bpf::now()?;
            self.leases.put(&self.index, Lease { renewed_at })?;
            match time.checked_sub(start.elapsed()) {
                Some(left) => thread::sleep(left.min(RENEWAL)),
                None => return Ok(()),
            }
        }
    }
}

/// Differs once another map has that name.
pub fn pin(name: &str) -> Option<u64> {
    Some(fs::metadata(pins::maps().join(name)).ok()?.ino())
}

pub fn open_map(name: &str) -> Result<MapData> {
    let path = pins::maps().join(name);
    MapData::from_pin(&path).with_context(|| format!("opening {}", path.display()))
}
