//! The commands that are too small for a file of their own.

use std::ffi::OsStr;

use anyhow::Result;

use crate::{
    dist,
    process::{Run, cargo, command, search_path, target_dir, workspace},
    setup, toolchain,
};

const DENY_WARNINGS: [&str; 3] = ["--", "--deny", "warnings"];
const SHELL_SCRIPTS: [&str; 3] = [
    ".ci/run",
    "tests/kubelet/node.sh",
    "tests/scenarios/neighbours/unpacked.sh",
];
/// The time that the benchmark's own code takes would draw every ratio toward 1.
const OPTIMISED_LAB: [&str; 2] = [
    "--config=profile.dev.package.lab.opt-level=2",
    "--config=profile.dev.package.lab.debug-assertions=false",
];

pub fn setup(for_tests: bool) -> Result<()> {
    if for_tests {
        setup::packages_for_testing(true)?;
        setup::for_testing(true)?;
    }
    setup::for_building()
}

pub fn lint() -> Result<()> {
    setup::for_linting()?;
    cargo("fmt --all --check").run()?;
    let in_workspace = |program| {
        let mut linter = command(program);
        linter.current_dir(workspace());
        linter
    };
    in_workspace("shellcheck").args(SHELL_SCRIPTS).run()?;
    in_workspace("actionlint")
        .arg(".github/workflows/ci.yaml")
        .run()?;
    in_workspace("helm")
        .args(["lint", "--strict", "--quiet", "helm/sluice"])
        .arg("--set=apiServer.host=192.0.2.1")
        .run()?;
    in_workspace("cargo-deny")
        .args(["--all-features", "check", "licenses", "sources"])
        .run()?;
    cargo("clippy --workspace --all-targets")
        .args(DENY_WARNINGS)
        .run()?;
    toolchain::cargo("clippy", &target_dir()?.join("ebpf"))?
        .env("PATH", search_path())
        .args(DENY_WARNINGS)
        .run()
}

/// The datapath's benchmark, unless the first word names another.
pub fn bench(words: &[String]) -> Result<()> {
    match words {
        [name, options @ ..]
            if ["control", "failover", "node", "sweep"].contains(&name.as_str()) =>
        {
            run_in_lab(&format!("bench-{name}"), options)
        }
        options => {
            setup::for_benchmarking()?;
            run_with(&OPTIMISED_LAB, "bench", options)
        }
    }
}

/// Runs one of the lab's programs.
pub fn run_in_lab(program: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    run_with(&[], program, args)
}

fn run_with(
    flags: &[&str],
    program: &str,
    args: impl IntoIterator<Item: AsRef<OsStr>>,
) -> Result<()> {
    setup::for_the_lab()?;
    dist::binary(None)?;
    cargo(&format!("run --package lab --bin {program}"))
        .args(flags)
        .arg("--")
        .args(args)
        .run()
}
