//! Debian's packages, unpacked into a folder of ours. Installing them would start system services,
//! add kernels to the boot menu or remove other packages.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use super::{announce, packages};
use crate::process::{Run, command, is_installed};

/// Unpacks `packages` into `root`, which appears only when it is whole.
pub fn unpack(packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
    let names: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
    announce(&format!("{} into {}", names.join(", "), root.display()));
    let parent = root.parent().context("no folder to unpack in")?;
    fs::create_dir_all(parent)?;
    let work = tempfile::tempdir_in(parent)?;
    apt("apt-get")?
        .args(["download", "--quiet=2", "--option=APT::Sandbox::User=root"])
        .args(names)
        .current_dir(&work)
        .run()?;
    let debs = fs::read_dir(&work)?.collect::<Result<Vec<_>, _>>()?;
    let draft = work.path().join("root");
    for deb in debs {
        command("dpkg-deb")
            .arg("--extract")
            .args([&deb.path(), &draft])
            .run()?;
    }
    Ok(fs::rename(draft, root)?)
}

/// `package`, and whatever it needs that this machine lacks.
pub fn with_missing_dependencies(package: &str) -> Result<Vec<String>> {
    let plan = apt("apt-get")?
        .args(["install", "--simulate", "--no-install-recommends", package])
        .read()?;
    Ok(words_after("Inst", &plan).map(str::to_owned).collect())
}

/// The package that a metapackage stands for.
pub fn behind(metapackage: &str) -> Result<String> {
    let relations = apt("apt-cache")?.args(["depends", metapackage]).read()?;
    let package = words_after("Depends:", &relations).next();
    package
        .map(str::to_owned)
        .with_context(|| format!("{metapackage} depends on nothing"))
}

fn apt(program: &str) -> Result<std::process::Command> {
    ensure!(
        is_installed(program),
        "this takes packages from Debian 12: run it there, or in a privileged debian:12 container"
    );
    packages::refresh();
    let mut apt = command(program);
    apt.env("LC_ALL", "C");
    Ok(apt)
}

fn words_after<'a>(label: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(label)).then(|| words.next())?
    })
}
