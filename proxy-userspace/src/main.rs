//! `sluice`: the agent, and the commands that read its maps.
//!
//! ```text
//! source ─► model ─► plan ─► reconcile ─► kernel (pinned maps) ◄─ inspect
//! devices ─► attachments                  sweeper ─► flow maps
//! ```

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

mod agent;
mod cleanup;
mod config;
mod conntrack;
mod devices;
mod document;
mod events;
mod firewall;
mod health;
mod http;
mod inspect;
mod kernel;
mod logging;
mod metrics;
mod model;
mod netlink;
mod on_link;
mod plan;
mod reconcile;
mod records;
mod source;
mod sweeper;
mod takeover;
mod tuning;

use std::{env, io, process::ExitCode};

use clap::{Parser, Subcommand};

/// A kube-proxy replacement in eBPF.
#[derive(Parser)]
#[command(name = "sluice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve this node's Services
    #[command(
        after_help = "Example:\n  sluice run --config=config.conf --hostname-override=node-1"
    )]
    Run(Box<config::Flags>),
    #[command(flatten)]
    Inspect(inspect::Command),
    /// Detach the programs and remove the maps, which ends every translated flow
    Cleanup {
        /// Then idle until SIGTERM. For the chart.
        #[arg(long, hide = true)]
        then_wait: bool,
    },
    /// Succeed if the agent in this container has finished its first sync. For readiness probes
    #[command(after_help = "Example:\n  kubectl exec -n kube-system sluice-x7k2p -- sluice ready")]
    Ready,
}

fn main() -> ExitCode {
    let result = match Cli::parse_from(config::with_subcommand(env::args_os())).command {
        Command::Run(flags) if flags.cleanup => cleanup::run(),
        Command::Run(flags) => agent::run(&flags),
        Command::Inspect(command) => command.run(&mut io::stdout().lock()),
        Command::Cleanup { then_wait: false } => cleanup::run(),
        Command::Cleanup { then_wait: true } => cleanup::run().and_then(|()| cleanup::then_wait()),
        Command::Ready => agent::check_ready(),
    };
    match result {
        Err(error) if !is_broken_pipe(&error) => {
            eprintln!("sluice: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// As after `sluice flows | head`.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    kind == Some(io::ErrorKind::BrokenPipe)
}

/// Property tests run from a fixed seed, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
