//! `sluice`: the agent, and the commands that read its maps.
//!
//! A folder imports only from the rows below its own.
//!
//! ```text
//! cli
//! agent
//! config   failover
//! services   nat   fast_path   node   sweeper   takeover
//! k8s   bpf   linux
//! model
//! input
//! ```

#![cfg_attr(not(test), warn(clippy::unwrap_used, clippy::expect_used))]

mod agent;
mod bpf;
mod cli;
mod config;
mod failover;
mod fast_path;
mod input;
mod k8s;
mod linux;
mod model;
mod nat;
mod node;
mod services;
mod sweeper;
mod takeover;

use std::{
    env,
    io::{self, Write as _},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory as _, Parser, Subcommand};
use clap_complete::Shell;

use crate::cli::{as_agent, cleanup, cluster, inspect, label_nodes, preflight, shadow, verify};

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
    /// Check that Sluice can work on this node, and change nothing. Exits with 1 if it cannot
    ///
    /// Given the agent's flags, it also checks the configuration and the access to the API server.
    #[command(after_help = "Example:\n  sluice preflight -o json")]
    Preflight(as_agent::Arguments),
    /// Check the flows that kube-proxy translates against what Sluice would do, and change nothing
    ///
    /// Give it the agent's flags. It exits with 1 if a flow differs, and with 2 if it sees none.
    #[command(
        after_help = "Example:\n  sluice shadow --config=config.conf --hostname-override=node-1 --duration=10m"
    )]
    Shadow(shadow::Command),
    /// Compare the API server's objects with the kernel's maps and rules, and fail if they differ
    ///
    /// Without flags, it takes those of this node's agent. It changes nothing, and the agent may be
    /// up or down.
    #[command(after_help = "Example:\n  sluice verify -o json")]
    Verify(as_agent::Arguments),
    /// Ask the agents of all nodes at once, with a kubeconfig. It is also `kubectl sluice`
    #[command(after_help = "Example:\n  sluice cluster status --context production")]
    Cluster(cluster::Command),
    Cleanup(cleanup::Command),
    LabelNodes(label_nodes::Command),
    /// Succeed if the agent in this container has finished its first sync. For readiness probes
    #[command(after_help = "Example:\n  kubectl exec -n kube-system sluice-x7k2p -- sluice ready")]
    Ready,
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  sluice completions bash > /etc/bash_completion.d/sluice")]
    Completions {
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let out = &mut io::stdout();
    let arguments: Vec<_> = env::args_os().collect();
    if let Some(command) = cluster::Command::of_plugin(&arguments) {
        return answered(command.run(out));
    }
    match Cli::parse_from(config::with_subcommand(arguments)).command {
        Command::Run(flags) if flags.cleanup => done(cleanup::run()),
        Command::Run(flags) => done(agent::run(&flags)),
        Command::Inspect(command @ inspect::Command::Explain(_)) => answered(command.run(out)),
        Command::Inspect(command) => listed(command.run(out)),
        Command::Preflight(arguments) => answered(preflight::run(&arguments, out)),
        Command::Shadow(command) => answered(command.run(out)),
        Command::Verify(arguments) => answered(verify::run(&arguments, out)),
        Command::Cluster(command) => answered(command.run(out)),
        Command::Cleanup(command) => done(command.run()),
        Command::LabelNodes(command) => done(command.run()),
        Command::Ready => done(agent::check_ready()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sluice", &mut script);
            listed(out.write_all(&script).map(|()| true).map_err(Into::into))
        }
    }
}

/// Of a command that does something: 1 if it failed.
fn done(outcome: Result<()>) -> ExitCode {
    outcome.map_or_else(|error| report(&error, 1), |()| ExitCode::SUCCESS)
}

/// Of a command that finds something out: 1 for no, and 2 if it could not tell.
fn answered(outcome: Result<bool>) -> ExitCode {
    outcome.map_or_else(|error| report(&error, 2), |yes| u8::from(!yes).into())
}

/// Of a command that only lists: a reader that has had enough is no failure.
fn listed(outcome: Result<bool>) -> ExitCode {
    match outcome {
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        other => answered(other),
    }
}

fn report(error: &anyhow::Error, code: u8) -> ExitCode {
    if !is_broken_pipe(error) {
        eprintln!("sluice: {error:#}");
    }
    code.into()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string);
            let help = help.unwrap_or_else(|| panic!("{command} has no example"));
            let example = help.lines().nth(1).unwrap().split_whitespace();
            let words = example.skip_while(|&word| word != "sluice");
            let words: Vec<_> = words.take_while(|&word| word != ">").collect();
            assert_eq!(words[1], command.get_name());
            Cli::try_parse_from(words).unwrap();
        }
    }

    #[test]
    fn the_manual_has_every_command_and_flag() {
        let manual = include_str!("../../docs/cli.md");
        let of_the_agent = include_str!("../../docs/configuration.md");
        for command in Cli::command().get_subcommands() {
            assert!(manual.contains(&format!("`sluice {command}")), "{command}");
            // These have pages of their own.
            if ["run", "cluster"].contains(&command.get_name()) {
                continue;
            }
            let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
            for flag in shown.filter_map(clap::Arg::get_long) {
                let is_in = |page: &str| page.contains(&format!("`--{flag}"));
                assert!(is_in(manual) || is_in(of_the_agent), "{command} --{flag}");
            }
        }
    }
}
