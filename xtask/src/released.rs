//! The last release, which the lab upgrades from. It is built from the repository's history.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use anyhow::{Result, ensure};

use crate::process::{Run, cargo, command, target_dir, workspace};

/// The last commit whose pins have layout 2.
const COMMIT: &str = "c76ddf8";

/// Makes `target/release/sluice-COMMIT`, unless it is there.
pub fn build() -> Result<()> {
    let (name, target) = (format!("sluice-{COMMIT}"), target_dir()?);
    if target.join("release").join(&name).exists() {
        return Ok(());
    }
    let source = target.join(&name);
    check_out(&source)?;
    // With a version and a name of its own, cargo takes none of its crates for today's.
    let agent = source.join("proxy-userspace/Cargo.toml");
    replace(&source.join("Cargo.toml"), "version", "0.1.0", "0.0.0")?;
    replace(&agent, "name", "sluice", &name)?;
    share_dependencies(&source, &agent)?;
    cargo("build --release --package proxy-userspace@0.0.0")
        .arg("--config=profile.release.package.'proxy-userspace@0.0.0'.opt-level=0")
        .arg("--target-dir")
        .arg(&target)
        .current_dir(&source)
        .run()?;
    Ok(fs::remove_dir_all(source)?)
}

/// Cargo builds a dependency again unless its version, features and profile are the same.
fn share_dependencies(source: &Path, agent: &Path) -> Result<()> {
    let root = workspace().canonicalize()?;
    fs::copy(root.join("Cargo.lock"), source.join("Cargo.lock"))?;
    // Today's agent has no library, as cargo warns, so this only turns its features on.
    let today = serde_json::to_string(&root.join("proxy-userspace"))?;
    let entry = format!("package = 'proxy-userspace'\npath = {today}");
    let mut manifest = File::options().append(true).open(agent)?;
    Ok(writeln!(manifest, "\n[dependencies.today]\n{entry}")?)
}

fn check_out(folder: &Path) -> Result<()> {
    let root = workspace().canonicalize()?;
    let git = || {
        let mut git = command("git");
        // The tests run as root, often in a checkout that is somebody else's.
        git.arg("-c")
            .arg(format!("safe.directory={}", root.display()))
            .current_dir(&root);
        git
    };
    ensure!(
        git().args(["cat-file", "-e", COMMIT]).succeeds(),
        "the upgrade tests build commit {COMMIT}, which git does not find here: they need a clone \
         with its history, and `git fetch --unshallow` completes a shallow one"
    );
    fs::create_dir_all(folder)?;
    let archive = folder.join("source.tar");
    git()
        .args(["archive", COMMIT, "--output"])
        .arg(&archive)
        .run()?;
    command("tar")
        .args(["--extract", "--file"])
        .arg(&archive)
        .current_dir(folder)
        .run()
}

fn replace(manifest: &Path, key: &str, old: &str, new: &str) -> Result<()> {
    let [old, new] = [old, new].map(|value| format!("\n{key} = \"{value}\"\n"));
    let text = fs::read_to_string(manifest)?;
    ensure!(text.contains(&old), "{} lacks {old:?}", manifest.display());
    Ok(fs::write(manifest, text.replacen(&old, &new, 1))?)
}
