//! Sluice on Debian's kernels, in QEMU. This program is both the host's side and the guest's.

mod console;
mod guest;
mod initramfs;
mod selection;
mod verifier;
mod vm;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};

use crate::{
    selection::{SELECTIONS, Selection},
    vm::Vm,
};

const OLDEST: &str = "6.1";
const KERNELS: [&str; 2] = [OLDEST, "6.12"];
/// As hardened nodes have it. Blinding each constant makes a program longer, and its jumps farther.
const HARDEN_JIT: &str = "echo 2 > /proc/sys/net/core/bpf_jit_harden";

fn main() -> ExitCode {
    match env::var("GUEST_ROLE").as_deref() {
        Ok("verifier") => lab::exit_code(verifier::load_every_program()),
        Ok("scenarios") => guest::run(),
        _ => on_the_host(),
    }
}

fn on_the_host() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    if !arguments.list
        && let Err(error) = lab::confine()
    {
        return lab::exit_code(Err(error));
    }
    let mut trials = Vec::new();
    for series in KERNELS {
        let loading = trial(series, "every_program_loads", every_program_loads);
        trials.push(loading.with_ignored_flag(series != OLDEST));
        trials.push(trial(series, "modules", play_own_scenarios));
        trials.extend(
            SELECTIONS
                .map(|selection| trial(series, selection.shape, move |vm| play(vm, selection))),
        );
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// A test in a guest of its own, for `--kernels`.
fn trial(
    series: &'static str,
    name: &str,
    test: impl FnOnce(Vm) -> Result<()> + Send + 'static,
) -> Trial {
    let test = move || {
        println!();
        let outcome = Vm::new(series).and_then(test);
        outcome.map_err(|error| format!("{error:#}").into())
    };
    Trial::test(format!("linux_{series}::{name}"), test).with_ignored_flag(true)
}

fn every_program_loads(vm: Vm) -> Result<()> {
    let options = verifier::OPTIONS.map(|name| {
        let value = env::var(name).unwrap_or_default();
        format!("{name}='{value}'")
    });
    let script = format!(
        "{HARDEN_JIT} && GUEST_ROLE=verifier {} kernels",
        options.join(" ")
    );
    console::run(vm, &script)
}

fn play(mut vm: Vm, selection: Selection) -> Result<()> {
    let scenarios = env::var_os("LAB_SCENARIOS").map(PathBuf::from);
    let scenarios = scenarios.context("`cargo xtask test --kernels` sets LAB_SCENARIOS")?;
    vm.add_the_lab()?;
    vm.files.program(&scenarios, "/bin/scenarios")?;
    let arguments = selection.arguments(&scenarios)?;
    let script = format!("{HARDEN_JIT} && scenarios --color=never {arguments}");
    console::run(vm, &script)
}

/// `GUEST_FILTER` narrows them.
fn play_own_scenarios(mut vm: Vm) -> Result<()> {
    vm.add_the_lab()?;
    vm.add_programs(&["kube-proxy", "stat", "umount", "wg"])?;
    let filter = env::var("GUEST_FILTER").unwrap_or_default();
    let script = format!("GUEST_ROLE=scenarios kernels --color=never '{filter}'");
    console::run(vm, &script)
}
