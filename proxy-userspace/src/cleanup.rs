//! `sluice cleanup`: takes Sluice off the node.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};

use crate::{
    devices::attach,
    kernel::pins::{self, Lock},
    on_link,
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
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(on_link::remove_all())?;
    for link in fs::read_dir(pins::links())? {
        pins::remove_link(&link?.path())?;
    }
    fs::remove_dir_all(pins::ROOT).with_context(|| format!("removing {}", pins::ROOT))
}
