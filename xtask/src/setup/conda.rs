//! Packages from conda-forge, for machines that have a client for it.

use std::path::Path;

use anyhow::{Context, Result};

use super::announce;
use crate::process::{Run, command, is_installed};

/// Installs `packages` alone in a new `prefix`.
pub fn create(prefix: &Path, packages: &[String]) -> Result<()> {
    let client = client().context("none of micromamba, mamba and conda is installed")?;
    announce(&format!(
        "{} from conda-forge into {}",
        packages.join(", "),
        prefix.display()
    ));
    command(client)
        .args([
            "create",
            "--yes",
            "--no-deps",
            "--override-channels",
            "--channel=conda-forge",
        ])
        .arg("--prefix")
        .arg(prefix)
        .args(packages)
        .run()
}

pub fn client() -> Option<&'static str> {
    ["micromamba", "mamba", "conda"]
        .into_iter()
        .find(|client| is_installed(client))
}
