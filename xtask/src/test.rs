//! `cargo xtask test`.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::{
    arch::Arch,
    dist::{self, Contents},
    process::{Run, cargo, command, workspace},
    released, setup,
};

/// The agent's unit tests use the dependencies that its binary was built with, and are checked as
/// in a debug build.
const AGENT_AS_IN_DEBUG: [&str; 3] = [
    "opt-level=0",
    "debug-assertions=true",
    "overflow-checks=true",
];

#[derive(Args)]
pub struct Selection {
    /// Run only the tests whose names contain this, such as `vxlan::sluice_all::v6`
    filter: Option<String>,
    /// Also run the tests that take many minutes, those of --kernels among them
    #[arg(long)]
    long: bool,
    /// Run only the tests on Linux 6.1 and 6.12, in QEMU
    #[arg(long, conflicts_with = "long")]
    kernels: bool,
}

impl Selection {
    fn is_everyday(&self) -> bool {
        !self.long && !self.kernels
    }

    fn apply_to<'a>(&self, test: &'a mut Command) -> &'a mut Command {
        test.args(&self.filter)
            .args((!self.is_everyday()).then_some("--include-ignored"))
    }

    /// Whether the command that `test` makes would run anything.
    fn matches_in(&self, test: impl Fn() -> Command) -> Result<bool> {
        let count = |flags: &[&str]| {
            let listing = test().args(&self.filter).arg("--list").args(flags).read()?;
            anyhow::Ok(listing.lines().filter(|it| it.ends_with(": test")).count())
        };
        Ok(if self.is_everyday() {
            count(&[])? > count(&["--ignored"])?
        } else {
            count(&["--include-ignored"])? > 0
        })
    }
}

/// One of the lab's test binaries.
struct Suite {
    name: String,
    path: PathBuf,
}

pub fn run(selection: &Selection) -> Result<()> {
    setup::ensure_root()?;
    setup::packages_for_testing(!selection.is_everyday())?;
    setup::for_building()?;
    // Each build has long stretches on one core.
    let suites = beside(
        || {
            dist::image(&Contents::default())?;
            dist::archive(&Contents::default())?;
            if !selection.kernels {
                for test in UNIT_TESTS {
                    selection.apply_to(&mut test()).run()?;
                }
                released::build()?;
            }
            Ok(())
        },
        || {
            setup::for_testing(!selection.is_everyday())?;
            build_suites()
        },
    )?;

    let named = |name| {
        let suite = suites.iter().find(|suite| suite.name == name);
        suite.with_context(|| format!("the lab has no test named {name}"))
    };
    let scenarios = named("scenarios")?;
    let bare = |suite: &Suite| {
        let mut test = command(&suite.path);
        test.current_dir(workspace().join("tests"))
            .env("LAB_SCENARIOS", &scenarios.path);
        test
    };
    let start = |suite: &Suite| {
        let mut test = bare(suite);
        selection.apply_to(&mut test);
        test
    };
    if let Some(filter) = &selection.filter {
        let mut matches = false;
        for suite in &suites {
            let runs = !selection.kernels || suite.name == "kernels";
            matches = matches || runs && selection.matches_in(|| bare(suite))?;
        }
        for test in UNIT_TESTS {
            matches = matches || !selection.kernels && selection.matches_in(test)?;
        }
        let hint = if selection.long {
            ""
        } else {
            ", unless it is one of --long"
        };
        ensure!(matches, "no test has `{filter}` in its name{hint}");
    }
    if selection.kernels {
        return start(named("kernels")?).run();
    }
    // Each suite has namespaces of its own, and spends most of its time waiting.
    let log = tempfile::NamedTempFile::new()?;
    let others = suites.iter().filter(|suite| suite.name != scenarios.name);
    let outcome = beside(
        || run_into(log.as_file(), others.map(|suite| (suite, start(suite)))),
        || start(scenarios).run(),
    );
    print!("{}", String::from_utf8_lossy(&fs::read(log.path())?));
    outcome?;
    if selection.long && selection.filter.is_none() {
        dist::binary(Some(Arch::Arm64))?;
    }
    Ok(())
}

const UNIT_TESTS: [fn() -> Command; 2] = [other_unit_tests, agents_unit_tests];

fn other_unit_tests() -> Command {
    cargo("test --workspace --exclude lab --exclude proxy-userspace --")
}

fn agents_unit_tests() -> Command {
    let settings = AGENT_AS_IN_DEBUG
        .map(|setting| format!("--config=profile.release.package.proxy-userspace.{setting}"));
    let mut agent = cargo("test --release --package proxy-userspace");
    agent.args(settings).arg("--");
    agent
}

fn build_suites() -> Result<Vec<Suite>> {
    // The lab is built on its own, as for the demo, so that the two share their dependencies.
    let messages =
        cargo("test --package lab --no-run --message-format=json-render-diagnostics").read()?;
    let suite = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        (message["profile"]["test"] == true).then_some(())?;
        Some(Suite {
            name: message["target"]["name"].as_str()?.to_owned(),
            path: message["executable"].as_str()?.into(),
        })
    };
    let mut suites: Vec<_> = messages.lines().filter_map(suite).collect();
    suites.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(suites)
}

/// Runs every suite in turn, whether or not one fails.
fn run_into<'a>(mut log: &File, suites: impl Iterator<Item = (&'a Suite, Command)>) -> Result<()> {
    let mut failed = Vec::new();
    for (suite, mut test) in suites {
        writeln!(log, "     Running {}", suite.name)?;
        let test = test.stdout(log.try_clone()?).stderr(log.try_clone()?);
        if !test.status()?.success() {
            failed.push(&*suite.name);
        }
    }
    ensure!(failed.is_empty(), "tests failed in {}", failed.join(", "));
    Ok(())
}

/// Runs `background` during `work`, and fails if either does.
fn beside<T>(
    background: impl FnOnce() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let background = scope.spawn(background);
        let outcome = work();
        let other = background.join().expect("set-up and tests never panic");
        match (outcome, other) {
            (Err(error), Err(other)) => Err(error.context(other)),
            (outcome, other) => other.and(outcome),
        }
    })
}
