//! `sluice cleanup`: takes Sluice off the node.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};

use crate::{
    devices::attach,
    kernel::pins::{self, Lock},
    on_link, tuning,
};

pub fn run() -> Result<()> {
    if !Path::new(pins::ROOT)
        .try_exists()
        .with_context(|| format!("reading {}", pins::ROOT))?
    {
        return Ok(());
    }
    let _lock = Lock::acquire()?;
    attach::detach_all()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(on_link::remove_all())?;
    for folder in [pins::maps(), pins::programs()] {
        fs::remove_dir_all(&folder).with_context(|| format!("removing {}", folder.display()))?;
    }
    // If this fails its records stay, for a run that may write sysctls.
    tuning::restore()?;
    fs::remove_dir_all(pins::ROOT).with_context(|| format!("removing {}", pins::ROOT))
}
