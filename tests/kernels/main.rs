//! Sluice on Debian's kernels, in QEMU. This program is both the host's side and the guest's.

mod initramfs;
mod verifier;
mod vm;

use std::{env, process::ExitCode, time::Duration};

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};

use crate::vm::Vm;

const OLDEST: &str = "6.1";
const KERNELS: [&str; 2] = [OLDEST, "6.12"];

fn main() -> ExitCode {
    match env::var("GUEST_ROLE").as_deref() {
        Ok("verifier") => lab::exit_code(verifier::load_every_program()),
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
    let trials = KERNELS.map(|series| {
        let name = format!("linux_{series}::every_program_loads");
        let test = move || every_program_loads(series).map_err(|error| format!("{error:#}").into());
        Trial::test(name, test).with_ignored_flag(series != OLDEST)
    });
    libtest_mimic::run(&arguments, trials.into()).exit_code()
}

fn every_program_loads(series: &str) -> Result<()> {
    let options = verifier::OPTIONS.map(|name| {
        let value = env::var(name).unwrap_or_default();
        format!("{name}='{value}'")
    });
    let script = format!("GUEST_ROLE=verifier {} kernels", options.join(" "));
    println!();
    Vm::new(series)?.run(&script, Duration::from_mins(10))
}
