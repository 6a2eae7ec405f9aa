//! Programs from the distribution.

use std::{collections::BTreeSet, process::Command, sync::Once};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::announce;
use crate::process::{Run, command, is_installed};

/// A program, and the package that holds it in each family of distributions.
#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    deb: &'static str,
    rpm: &'static str,
    arch: &'static str,
}

impl Tool {
    pub fn new(program: &'static str, package: &'static str) -> Self {
        Self {
            program,
            deb: package,
            rpm: package,
            arch: package,
        }
    }

    pub fn rpm(self, rpm: &'static str) -> Self {
        Self { rpm, ..self }
    }

    pub fn arch(self, arch: &'static str) -> Self {
        Self { arch, ..self }
    }
}

struct Manager {
    program: &'static str,
    install: &'static [&'static str],
    package: fn(&Tool) -> &'static str,
}

const MANAGERS: &[Manager] = &[
    Manager {
        program: "apt-get",
        install: &["install", "--yes", "--no-install-recommends"],
        package: |tool| match tool.deb {
            // On Ubuntu, the kernel's tools provide it.
            "bpftool" if is_ubuntu() => "linux-tools-generic",
            package => package,
        },
    },
    Manager {
        program: "dnf",
        install: &["install", "--assumeyes"],
        package: |tool| tool.rpm,
    },
    Manager {
        program: "pacman",
        install: &["--sync", "--needed", "--noconfirm"],
        package: |tool| tool.arch,
    },
];

pub fn ensure(tools: &[Tool]) -> Result<()> {
    let missing: Vec<_> = tools
        .iter()
        .filter(|tool| !is_installed(tool.program))
        .collect();
    install(missing)
}

/// Makes sure that `compiler` can link the C library statically.
pub fn ensure_static_libc(compiler: &str, libc: &Tool) -> Result<()> {
    let found = command(compiler).arg("-print-file-name=libc.a").read()?;
    // It repeats a name that it cannot find.
    install(Vec::from_iter((!found.starts_with('/')).then_some(libc)))
}

fn install(missing: Vec<&Tool>) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let programs = missing
        .iter()
        .map(|tool| tool.program)
        .collect::<Vec<_>>()
        .join(", ");
    let manager = MANAGERS
        .iter()
        .find(|manager| is_installed(manager.program));
    let manager = manager.with_context(|| format!("install these and try again: {programs}"))?;
    ensure!(
        geteuid().is_root() || is_installed("sudo"),
        "without root, these cannot be installed: {programs}"
    );

    announce(&format!("{programs} with {}", manager.program));
    refresh();
    let packages: BTreeSet<_> = missing.into_iter().map(manager.package).collect();
    as_root(manager.program)
        .args(manager.install)
        .args(packages)
        .run()
}

/// Fetches apt's lists of packages, once in a run. The other managers do that by themselves.
pub fn refresh() {
    static REFRESHED: Once = Once::new();
    REFRESHED.call_once(|| {
        if is_installed("apt-get") {
            // One unreachable repository fails this, and may not be the one that we need.
            let _ = as_root("apt-get").args(["update", "--quiet=2"]).run();
        }
    });
}

fn as_root(program: &str) -> Command {
    let mut env = command(if geteuid().is_root() { "env" } else { "sudo" });
    env.args(["DEBIAN_FRONTEND=noninteractive", program]);
    env
}

fn is_ubuntu() -> bool {
    std::fs::read_to_string("/etc/os-release").is_ok_and(|release| release.contains("ubuntu"))
}
