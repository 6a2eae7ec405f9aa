//! Notes that the agent leaves for the CLI: how it fares, and what `sluice cleanup` must undo.
//!
//! Each is a symlink among the pins, since bpffs can hold text in no other form. So it outlives the
//! agent, and lasts until the next boot.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::{
    fcntl::AT_FDCWD,
    sys::{
        stat::{UtimensatFlags, utimensat},
        time::TimeSpec,
    },
};

use super::pins;

pub struct Records {
    folder: PathBuf,
}

impl Records {
    pub fn of(kind: &str) -> Self {
        Self::within(&Path::new(pins::ROOT).join(kind))
    }

    pub fn within(folder: &Path) -> Self {
        let folder = folder.to_owned();
        Self { folder }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let text = fs::read_link(self.folder.join(name)).ok()?;
        text.into_os_string().into_string().ok()
    }

    /// bpffs takes no name with a dot in it.
    pub fn put(&self, name: &str, text: &str) -> Result<()> {
        pins::create_folder(&self.folder)?;
        pins::replace(&self.folder.join(name), |path| Ok(symlink(text, path)?))
            .with_context(|| format!("recording {name} in {}", self.folder.display()))
    }

    /// How long ago it was put or renewed.
    pub fn age(&self, name: &str) -> Option<Duration> {
        let record = fs::symlink_metadata(self.folder.join(name)).ok()?;
        Some(record.modified().ok()?.elapsed().unwrap_or_default())
    }

    pub fn renew(&self, name: &str) -> Result<()> {
        let (path, now) = (self.folder.join(name), TimeSpec::UTIME_NOW);
        let itself = UtimensatFlags::NoFollowSymlink;
        Ok(utimensat(AT_FDCWD, &path, &now, &now, itself)?)
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        pins::remove(&self.folder.join(name))
    }

    pub fn all(&self) -> BTreeMap<String, String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names
            .filter_map(|name| self.get(&name).map(|text| (name, text)))
            .collect()
    }
}
