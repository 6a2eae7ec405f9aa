//! `sluice cleanup`: takes Sluice off the node.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};

use crate::{
    devices::attach,
    kernel::pins::{self, Lock},
};

pub fn run() -> Result<()> {
    if !Path::new(pins::ROOT)
        .try_exists()
        .with_context(|| format!("reading {}", pins::ROOT))?
    {
        return Ok(());
    }
    let _lock = Lock::acquire()?;
    for device in &nix::net::if_::if_nameindex().context("listing devices")? {
        attach::detach_filters(&device.name().to_string_lossy());
    }
    // A link detaches when its last pin goes.
    fs::remove_dir_all(pins::ROOT).with_context(|| format!("removing {}", pins::ROOT))
}
