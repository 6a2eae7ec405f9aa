//! The commands that ask every node's agent, by way of the API server. They are also
//! `kubectl sluice`, and need no privilege on the machine that they run on.

mod agents;
mod api;
mod bundle;
mod objects;
mod service;
mod status;

use std::{ffi::OsString, io::Write, path::Path};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use self::agents::{Agents, Selection};
use super::inspect::output::Output;

/// kubectl runs a program of this name for `kubectl sluice`.
const PLUGIN: &str = "kubectl-sluice";

/// Ask Sluice's agents on all nodes at once
#[derive(Parser)]
#[command(name = PLUGIN, bin_name = "kubectl sluice", version)]
struct Plugin {
    #[command(flatten)]
    command: Command,
}

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    question: Question,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Subcommand)]
enum Question {
    /// Show each node's version, last sync, drift and fast path. Exits with 1 unless all is well
    #[command(after_help = "Example:\n  kubectl sluice status --selector pool=canary")]
    Status {
        /// Do not look for drift, for which each node lists all Services and EndpointSlices
        #[arg(long)]
        no_verify: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Ask all nodes about one Service. Exits with 1 unless they all agree with the API server
    #[command(after_help = "Example:\n  kubectl sluice service kube-system/kube-dns")]
    Service(service::Options),
    /// Write a tar file with each node's state and logs, and no credentials
    #[command(after_help = "Example:\n  kubectl sluice bundle --node node-7 --with-services")]
    Bundle(bundle::Options),
}

impl Command {
    /// Parses the command line, if the program is started under the plugin's name.
    pub fn of_plugin(arguments: &[OsString]) -> Option<Self> {
        let is_plugin = Path::new(arguments.first()?).ends_with(PLUGIN);
        is_plugin.then(|| Plugin::parse_from(arguments).command)
    }

    /// Returns whether all is well.
    pub fn run(&self, out: &mut dyn Write) -> Result<bool> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let outcome = runtime.block_on(async {
            let agents = Agents::find(&self.selection).await?;
            match &self.question {
                Question::Status { no_verify, output } => {
                    status::print(&agents, !no_verify, *output, out).await
                }
                Question::Service(options) => service::print(&agents, options, out).await,
                Question::Bundle(options) => bundle::write(&agents, options, out).await,
            }
        });
        // A lookup of the server's name may still hang.
        runtime.shutdown_background();
        outcome
    }
}

/// The first few, and how many more there are.
fn abridged(items: &[impl AsRef<str>], most: usize, separator: &str) -> String {
    let shown: Vec<_> = items.iter().take(most).map(AsRef::as_ref).collect();
    match items.len() - shown.len() {
        0 => shown.join(separator),
        more => format!("{}{separator}and {more} more", shown.join(separator)),
    }
}

/// For a name that becomes part of a URL, or of another command line.
fn dns_label(text: &str) -> Result<String, String> {
    let is_allowed = |letter: char| matches!(letter, 'a'..='z' | '0'..='9' | '-');
    if (1..=63).contains(&text.len()) && text.chars().all(is_allowed) && !text.starts_with('-') {
        Ok(text.to_owned())
    } else {
        Err(format!(
            "{text:?} is not a name: it may have up to 63 small letters, digits and hyphens"
        ))
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory as _;

    use super::*;

    #[test]
    fn the_manual_has_every_command_and_flag() {
        let (manual, plugin) = (include_str!("../../../docs/cluster.md"), Plugin::command());
        for command in plugin.get_subcommands() {
            assert!(
                manual.contains(&format!("kubectl sluice {command}")),
                "{command}"
            );
            let help = command.get_after_help().unwrap().to_string();
            Plugin::try_parse_from(help.split_whitespace().skip(2)).unwrap();
            let flags = plugin.get_arguments().chain(command.get_arguments());
            for flag in flags.filter_map(clap::Arg::get_long) {
                assert!(manual.contains(&format!("`--{flag}")), "{command} --{flag}");
            }
        }
    }
}
