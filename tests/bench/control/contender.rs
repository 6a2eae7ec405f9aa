//! Who is measured: how each is started, and how it is taken off the node again.

use std::{env, fmt, os::unix::fs::symlink, process::Command};

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use lab::{Node, scratch, sluice_binary};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    Iptables,
    Nftables,
    Sluice,
}

impl Contender {
    pub fn command(self, node: &Node) -> Result<Command> {
        let mode = if self == Self::Nftables {
            "nftables"
        } else {
            "iptables"
        };
        node.agent
            .configure(&json!({ "mode": mode, mode: { "minSyncPeriod": "1ms" } }))?;
        let mut command = Command::new("env");
        match self {
            Self::Iptables => command.args([&path_with_legacy_iptables()?, "kube-proxy"]),
            Self::Nftables => command.arg("kube-proxy"),
            Self::Sluice => command.arg(sluice_binary()?),
        };
        command.arg("--config").arg(node.agent.config_file());
        command.args(["--hostname-override", node.name()]);
        Ok(command)
    }

    /// Faster than `kube-proxy --cleanup`, which removes chain after chain.
    pub fn clear(self, node: &Node) -> Result<()> {
        let lines: &[&str] = match self {
            Self::Iptables => &[
                "iptables-legacy -t nat -F",
                "iptables-legacy -t nat -X",
                "iptables-legacy -F",
                "ip6tables-legacy -t nat -F",
                "ip6tables-legacy -F",
            ],
            Self::Nftables => &[
                "nft delete table ip kube-proxy",
                "nft delete table ip6 kube-proxy",
            ],
            Self::Sluice => return node.sluice("cleanup").map(drop),
        };
        lines.iter().try_for_each(|line| node.run(line).map(drop))
    }
}

/// Through iptables-nft, kube-proxy takes many minutes to load 10,000 Services.
fn path_with_legacy_iptables() -> Result<String> {
    let legacy = which::which("xtables-legacy-multi").context("iptables-legacy is missing")?;
    let folder = scratch("iptables-legacy")?;
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            symlink(&legacy, folder.join(format!("{family}{suffix}")))?;
        }
    }
    Ok(format!("PATH={}:{}", folder.display(), env::var("PATH")?))
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Iptables => "kube-proxy, iptables",
            Self::Nftables => "kube-proxy, nftables",
            Self::Sluice => "Sluice",
        })
    }
}
