//! firewalld and ufw, which the lab runs on its nodes. Installed, they would guard this machine.

use std::{collections::BTreeSet, os::unix::fs::symlink};

use anyhow::Result;

use super::debian;
use crate::toolchain::tools_dir;

const FIREWALLS: [&str; 3] = ["firewalld", "python3-firewall", "ufw"];
/// What they run on. Their other dependencies, such as polkit, serve a desktop.
const RUNTIME: [&str; 5] = [
    "dbus-daemon",
    "python3",
    "python3-dbus",
    "python3-gi",
    "python3-nftables",
];

pub fn ensure() -> Result<()> {
    let root = tools_dir().join("firewalls");
    if root.exists() {
        return Ok(());
    }
    let mut packages = BTreeSet::from(FIREWALLS.map(str::to_owned));
    for package in RUNTIME {
        packages.extend(debian::with_missing_dependencies(package)?);
    }
    debian::unpack(&Vec::from_iter(packages), &root)?;
    // The lab lays the packages over the system that has their other dependencies.
    Ok(symlink(debian::root()?, root.join("system"))?)
}
