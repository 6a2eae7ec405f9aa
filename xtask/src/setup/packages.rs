//! Programs from the distribution.

use std::{collections::BTreeSet, process::Command, sync::Once};

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;

use super::announce;
use crate::process::{Run, command, is_installed};

/// A program, and the package that holds it in each family of distributions.
#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    /// For a static library, the compiler that must find it.
    compiler: Option<&'static str>,
    deb: &'static str,
    rpm: &'static str,
    arch: &'static str,
}

impl Tool {
    pub const fn new(program: &'static str, package: &'static str) -> Self {
        Self {
            program,
            compiler: None,
            deb: package,
            rpm: package,
            arch: package,
        }
    }

    pub const fn rpm(self, rpm: &'static str) -> Self {
        Self { rpm, ..self }
    }

    pub const fn arch(self, arch: &'static str) -> Self {
        Self { arch, ..self }
    }

    /// The C library, for `compiler` to link statically.
    pub const fn static_libc(compiler: &'static str, package: &'static str) -> Self {
        Self {
            compiler: Some(compiler),
            ..Self::new("libc.a", package)
        }
    }

    fn is_there(&self) -> bool {
        let Some(compiler) = self.compiler else {
            return is_installed(self.program);
        };
        let found = (command(compiler).arg(format!("-print-file-name={}", self.program))).read();
        // It repeats a name that it cannot find.
        found.is_ok_and(|path| path.starts_with('/'))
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

impl Manager {
    fn packages(&self, tools: &[&Tool]) -> Vec<&'static str> {
        let packages: BTreeSet<_> = tools.iter().copied().map(self.package).collect();
        Vec::from_iter(packages)
    }
}

/// Installs all that is missing in one step, or names it all in one error.
pub fn ensure(tools: &[Tool]) -> Result<()> {
    install(&missing(tools))?;
    let left = missing(tools);
    if !left.is_empty() {
        bail!(advice(&left));
    }
    Ok(())
}

fn missing(tools: &[Tool]) -> Vec<&Tool> {
    tools.iter().filter(|tool| !tool.is_there()).collect()
}

fn install(tools: &[&Tool]) -> Result<()> {
    let manager = MANAGERS.iter().find(|it| is_installed(it.program));
    let may_install = !tools.is_empty() && (geteuid().is_root() || is_installed("sudo"));
    let Some(manager) = manager.filter(|_| may_install) else {
        return Ok(());
    };
    announce(&format!("{} with {}", names(tools), manager.program));
    refresh();
    as_root(manager.program)
        .args(manager.install)
        .args(manager.packages(tools))
        .run()
        .with_context(|| format!("{}\nThe attempt to do so failed", advice(tools)))
}

fn names(tools: &[&Tool]) -> String {
    let names: Vec<_> = tools.iter().map(|tool| tool.program).collect();
    names.join(", ")
}

fn advice(tools: &[&Tool]) -> String {
    let line = |manager: &Manager| {
        let words = [
            &[manager.program],
            manager.install,
            &manager.packages(tools),
        ];
        words.concat().join(" ")
    };
    format!(
        "this machine lacks {}. Install them as root, and try again:\n    {}",
        names(tools),
        MANAGERS.iter().map(line).collect::<Vec<_>>().join("\n    ")
    )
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_message_names_all_that_is_missing_for_each_manager() {
        let tools = [
            Tool::new("absent-one", "one").rpm("one-tools"),
            Tool::new("sh", "dash"),
            Tool::new("absent-too", "one").arch("two"),
            Tool::static_libc("absent-cc", "libc"),
        ];
        assert_eq!(
            advice(&missing(&tools)),
            "this machine lacks absent-one, absent-too, libc.a. Install them as root, and try again:
    apt-get install --yes --no-install-recommends libc one
    dnf install --assumeyes libc one one-tools
    pacman --sync --needed --noconfirm libc one two"
        );
    }
}
