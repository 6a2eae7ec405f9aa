//! `sluice preflight`: whether Sluice can work on this node, and what its operator should know.
//! It changes nothing.

mod cluster;
mod cluster_ips;
pub mod fast_path;
mod kernel;
mod network;

use std::io::Write;

use anyhow::Result;
use serde::Serialize;

pub use self::{cluster_ips::kube_proxys as kube_proxys_addresses, network::obstacles_on_devices};
use super::as_agent::Arguments;
use crate::cli::inspect::{
    output,
    output::{Format, Tone, printable},
};

/// A check gives no more lines than this.
const MOST_FINDINGS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Level {
    Ok,
    /// Sluice works, but something may not be as its operator expects.
    Warning,
    /// Sluice cannot work.
    Failure,
}

type Findings = Vec<(Level, String)>;
/// A check's name, what it means if the check itself fails, and its outcome.
type Check = (&'static str, Level, Result<Findings>);

#[derive(Serialize)]
struct Line {
    check: &'static str,
    level: Level,
    detail: String,
}

/// Returns whether Sluice can work.
pub fn run(Arguments { flags, output }: &Arguments, out: &mut dyn Write) -> Result<bool> {
    use Level::{Failure, Warning};

    let checks = [
        ("capabilities", Failure, kernel::capabilities()),
        ("bpffs", Failure, kernel::pins()),
        ("programs", Failure, kernel::programs()),
        ("nftables", Failure, kernel::nftables()),
        ("conntrack", Warning, kernel::conntrack()),
        ("devices", Warning, network::devices()),
        ("forwarding", Warning, network::forwarding()),
        ("routes", Warning, network::routes()),
        ("ipsec", Warning, network::ipsec()),
        ("direct-return", Warning, Ok(network::direct_return())),
        ("kube-proxy", Warning, network::kube_proxy()),
    ];
    let mut lines = Vec::new();
    for (check, on_error, outcome) in checks.into_iter().chain(cluster::checks(flags)) {
        let mut findings = outcome.unwrap_or_else(|error| vec![(on_error, format!("{error:#}"))]);
        let more = findings.split_off(findings.len().min(MOST_FINDINGS));
        let level = more.first().map(|&(level, _)| level);
        findings.extend(level.map(|level| (level, format!("and {} more", more.len()))));
        lines.extend(findings.into_iter().map(|(level, detail)| Line {
            check,
            level,
            detail,
        }));
    }
    match output.format {
        Format::Json => output::json(&lines, out)?,
        Format::Table => lines.iter().try_for_each(|line| line.print(out))?,
    }
    Ok(lines.iter().all(|line| line.level != Failure))
}

impl Line {
    fn print(&self, out: &mut dyn Write) -> Result<()> {
        let level = match self.level {
            Level::Ok => Tone::Good.paint("ok     "),
            Level::Warning => Tone::Doubtful.paint("warning"),
            Level::Failure => Tone::Bad.paint("FAILURE"),
        };
        let (check, detail) = (self.check, printable(&self.detail));
        Ok(writeln!(out, "{level}  {check:<13}  {detail}")?)
    }
}

/// `warnings`, or if there is none, that all is `well`.
fn warnings_or(well: &str, warnings: impl IntoIterator<Item = String>) -> Findings {
    let warn = |detail| (Level::Warning, detail);
    let mut findings: Findings = warnings.into_iter().map(warn).collect();
    findings.extend(findings.is_empty().then(|| (Level::Ok, well.to_owned())));
    findings
}
