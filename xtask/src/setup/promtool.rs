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
    // Debian 13 gave it a package of its own.
    for package in ["prometheus", "promtool"] {
        if from_deb(package).is_ok() {
            return Ok(());
        }
    }
    programs::ensure(&[programs::PROMTOOL])
}

fn from_deb(package: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let root = folder.path().join(package);
    debian::unpack(&[package], &root)?;
    programs::keep(&root.join("usr/bin/promtool"))
}
