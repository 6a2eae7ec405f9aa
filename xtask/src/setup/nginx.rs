//! nginx, which the benchmark runs in a pod. Its package starts a system service, so this takes the
//! one program and installs nothing.

use std::fs;

use anyhow::Result;

use super::{debian, programs};
use crate::process::{is_installed, tools_bin};

pub fn ensure() -> Result<()> {
    if is_installed("nginx") {
        return Ok(());
    }
    fs::create_dir_all(tools_bin())?;
    let folder = tempfile::tempdir_in(tools_bin())?;
    let root = folder.path().join("nginx");
    debian::unpack(&["nginx"], &root)?;
    programs::keep(&root.join("usr/sbin/nginx"))
}
