//! `sluice cleanup`: takes Sluice off the node.

use std::{
    env,
    ffi::OsString,
    future::pending,
    path::Path,
    process::{self, Child},
    time::Duration,
};

use anyhow::{Context as _, Result};
use clap::Args;
use proxy_common::net::Family;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use crate::{
    agent,
    bpf::{maps::Maps, migration, pins, pins::Lock},
    fast_path, nat,
    node::{devices::attach, tuning},
    takeover::{ipvs, rules},
};

/// Between two looks for kube-proxy's rules.
const PAUSE: Duration = Duration::from_millis(500);

/// Take Sluice off the node, and leave live flows to conntrack
#[derive(Args)]
#[command(after_help = "Example:\n  sluice cleanup --after-kube-proxy")]
pub struct Command {
    /// First wait until kube-proxy has written its rules, however long that takes
    #[arg(long)]
    after_kube_proxy: bool,
    /// The agent's flags. With them, Services are kept up to date during that wait
    #[arg(last = true, value_name = "FLAGS", requires = "after_kube_proxy")]
    agent: Vec<OsString>,
    /// Then idle until SIGTERM. For the chart.
    #[arg(long, hide = true)]
    then_wait: bool,
}

impl Command {
    pub fn run(self) -> Result<()> {
        if self.after_kube_proxy && pins::maps().exists() {
            until_stopped(await_kube_proxy(&self.agent))?
                .context("stopped before kube-proxy had its rules, so nothing was removed")?;
        }
        run()?;
        if self.then_wait {
            // A DaemonSet's container would be started again if it ended.
            until_stopped(pending::<Result<()>>())?;
        }
        Ok(())
    }
}

pub fn run() -> Result<()> {
    // Filters and rules outlast the pins' folder, so only this says that no agent has ever run.
    if !pins::has_bpffs() {
        return Ok(());
    }
    let _lock = Lock::acquire()?;
    leave_flows_to_conntrack();
    attach::detach_all()?;
    nat::remove()?;
    ipvs::routes::remove_unless(|_| false)?;
    for folder in [
        pins::maps(),
        pins::programs(),
        migration::former(),
        migration::next(),
    ] {
        pins::remove_folder(&folder)?;
    }
    // If this fails its records stay, for a run that may write sysctls.
    tuning::restore()?;
    pins::remove_folder(Path::new(pins::ROOT))
}

/// What fails here only costs flows, so it is reported and the cleanup goes on.
fn leave_flows_to_conntrack() {
    // Pins that are incomplete, or of another layout, have no flows that could be read.
    let exported = Maps::open().map_or(Ok(0), |maps| fast_path::export_all(&maps));
    match agent::leave_layout2().and(exported) {
        Ok(0) => {}
        Ok(lost) => eprintln!("sluice: conntrack cannot take {lost} flows over, so they end"),
        Err(error) => eprintln!("sluice: flows are not handed over to conntrack: {error:#}"),
    }
}

async fn await_kube_proxy(agent_flags: &[OsString]) -> Result<()> {
    let (mut stand_in, mut awaited) = (None, None);
    loop {
        let Some(family) = family_without_kube_proxy()? else {
            return Ok(());
        };
        if awaited.replace(family) != Some(family) {
            eprintln!("sluice: waiting for kube-proxy's IPv{} rules", family as u8);
        }
        if stand_in.is_none() && !agent_flags.is_empty() && !Lock::is_held()? {
            stand_in = Some(StandIn::start(agent_flags)?);
        }
        sleep(PAUSE).await;
    }
}

/// kube-proxy must serve each family that Sluice has frontends in, and one at least.
fn family_without_kube_proxy() -> Result<Option<Family>> {
    let served = rules::served_families()?;
    // Pins that are incomplete, or of another layout, have no frontends that could be read.
    let frontends = Maps::open().and_then(|maps| maps.frontends.entries::<Vec<_>>());
    let frontends = frontends.unwrap_or_default();
    let mut needed = frontends.iter().map(|(it, _)| Family::of(it.address.ip()));
    let missing = needed.find(|family| !served.contains(family));
    Ok(missing.or(served.is_empty().then_some(Family::V4)))
}

/// An agent that gives way to kube-proxy. It is a process of its own, so that an agent
/// which cannot work does not keep the node from being cleaned.
struct StandIn(Child);

impl StandIn {
    fn start(flags: &[OsString]) -> Result<Self> {
        let mut command = process::Command::new(env::current_exe()?);
        let child = command.args(["run", "--stand-in"]).args(flags).spawn();
        child.map(Self).context("starting an agent")
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Returns `None` after SIGTERM, which a container's first process would otherwise ignore.
pub fn until_stopped<T>(work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            outcome = work => outcome.map(Some),
            _ = terminate.recv() => Ok(None),
        }
    })
}
