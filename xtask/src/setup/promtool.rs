//! Prometheus' checker of metrics. Distributions ship it with the server, whose package starts a
//! system service, so this takes the one program and installs nothing.

use std::fs;

use anyhow::Result;

use super::{debian, programs};
use crate::process::{is_installed, tools_bin};

pub fn ensure() -> Result<()> {
    if is_installed("promtool") {
        return Ok(());
    }
    fs::create_dir_all(tools_bin())?;
    if debian::is_this_system() && from_deb().is_ok() {
        return Ok(());
    }
    programs::ensure(&[programs::PROMTOOL])
}

fn from_deb() -> Result<()> {
    let folder = tempfile::tempdir_in(tools_bin())?;
    let root = folder.path().join("prometheus");
    debian::unpack(&["prometheus"], &root)?;
    programs::keep(&root.join("usr/bin/promtool"))
}
