//! `cargo xtask bench`: Sluice beside kube-proxy, all live at once and taking turns on one core.

mod contender;
mod report;
mod rounds;
mod sender;
mod transit;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use self::{
    contender::Contender,
    rounds::{SLICE, Workload, interleave},
    transit::Transit,
};

/// Measures Sluice beside kube-proxy.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only these contenders; one alone suits `perf record`
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// How long each contender runs in all
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u64).range(1..=600))]
    seconds: u64,
}

fn main() -> ExitCode {
    let options = Options::parse();
    lab::exit_code(lab::confine().and_then(|()| measure::<Transit>(&options)))
}

fn measure<W: Workload>(options: &Options) -> Result<()> {
    let mut contenders = Contender::value_variants().to_vec();
    contenders.retain(|contender| options.only.is_empty() || options.only.contains(contender));
    println!("{}", W::DESCRIPTION);
    let mut workload = W::set_up(&contenders)?;

    let rounds = Duration::from_secs(options.seconds)
        .as_millis()
        .div_ceil(SLICE.as_millis());
    let results = on_one_core(|core| {
        println!("Running {rounds} rounds of {SLICE:?} slices on core {core}.\n");
        interleave(&mut workload, &contenders, rounds.try_into()?)
    })?;
    println!("{}", report::rates(&results));
    if let Some(targets) = report::targets(&results, W::TARGETS) {
        println!("\n{targets}");
    }
    Ok(())
}

/// Pins this thread alone, and only for `work`, so that no daemon inherits the core.
fn on_one_core<T>(work: impl FnOnce(usize) -> Result<T>) -> Result<T> {
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    // The first core takes most of the machine's interrupts.
    let core = (0..CpuSet::count()).rfind(|&core| allowed.is_set(core) == Ok(true));
    let core = core.context("no core is allowed")?;
    let mut one = CpuSet::new();
    one.set(core)?;
    sched_setaffinity(this_thread, &one)?;
    let result = work(core);
    sched_setaffinity(this_thread, &allowed)?;
    result
}
