//! What each command does.

use std::ffi::OsStr;

use anyhow::Result;

use crate::{
    process::{Run, cargo, command, search_path, target_dir, workspace},
    setup, toolchain,
};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];

pub fn setup(for_tests: bool) -> Result<()> {
    setup::for_building()?;
    if for_tests {
        setup::for_the_lab()?;
        setup::for_all_kernels()?;
    }
    Ok(())
}

pub fn build() -> Result<()> {
    setup::for_building()?;
    cargo("build --release --package proxy-userspace").run()
}

pub fn lint() -> Result<()> {
    setup::for_linting()?;
    cargo("fmt --all --check").run()?;
    command("shellcheck")
        .arg(workspace().join(".ci/run"))
        .run()?;
    cargo("clippy --workspace --all-targets")
        .args(DENY_WARNINGS)
        .run()?;
    toolchain::cargo("clippy", &target_dir()?.join("ebpf"))?
        .env("PATH", search_path())
        .args(DENY_WARNINGS)
        .run()
}

pub fn test(filter: Option<&str>, long: bool) -> Result<()> {
    setup::for_the_lab()?;
    if long {
        setup::for_all_kernels()?;
    } else {
        setup::for_the_oldest_kernel()?;
    }
    build()?;
    // The lab is built on its own, as for the demo, so that the two share their dependencies.
    for packages in ["--workspace --exclude lab", "--package lab"] {
        cargo(&format!("test {packages} --"))
            .args(filter)
            .args(long.then_some("--include-ignored"))
            .run()?;
    }
    Ok(())
}

/// Runs one of the lab's programs.
pub fn run_in_lab(program: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    setup::for_the_lab()?;
    build()?;
    cargo(&format!("run --package lab --bin {program} --"))
        .args(args)
        .run()
}
