//! Prometheus' checker of metrics. Distributions ship it with the server, whose package starts a
//! system service, so this takes the one program and installs nothing.

use std::{env::consts::ARCH, fs, path::Path};

use anyhow::{Context, Result, bail};

use super::{announce, download};
use crate::process::{Run, command, is_installed, tools_bin};

const RELEASE: &str = "3.5.0";

pub fn ensure() -> Result<()> {
    if is_installed("promtool") {
        return Ok(());
    }
    announce(&format!("promtool into {}", tools_bin().display()));
    fs::create_dir_all(tools_bin())?;
    // Debian 13 gave it a package of its own.
    for package in ["prometheus", "promtool"] {
        if is_installed("apt-get") && from_deb(package).is_ok() {
            return Ok(());
        }
    }
    from_release()
}

fn from_deb(package: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    command("apt-get")
        .args(["download", package])
        .current_dir(&folder)
        .run()?;
    let deb = fs::read_dir(&folder)?
        .next()
        .context("nothing was downloaded")??;
    command("dpkg-deb")
        .arg("--extract")
        .arg(deb.path())
        .arg(folder.path())
        .run()?;
    keep(&folder.path().join("usr/bin/promtool"))
}

fn from_release() -> Result<()> {
    let arch = match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => bail!("set-up knows of no Prometheus release for {other}"),
    };
    let release = format!("https://github.com/prometheus/prometheus/releases/download/v{RELEASE}");
    let name = format!("prometheus-{RELEASE}.linux-{arch}");
    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("prometheus.tar.gz");
    download::verified(
        &format!("{release}/{name}.tar.gz"),
        &format!("{release}/sha256sums.txt"),
        &archive,
    )?;
    let program = format!("{name}/promtool");
    command("tar")
        .args(["--extract", "--gzip", "--file"])
        .arg(archive)
        .arg(&program)
        .current_dir(&folder)
        .run()?;
    keep(&folder.path().join(program))
}

/// Half a copy must not pass for the program.
fn keep(program: &Path) -> Result<()> {
    let draft = tools_bin().join("promtool.part");
    fs::copy(program, &draft)?;
    Ok(fs::rename(draft, tools_bin().join("promtool"))?)
}
