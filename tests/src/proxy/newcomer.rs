//! A second agent on a node, as a rolling upgrade starts one.

use std::{fs::read_link, path::Path, process::Command};

use anyhow::{Context, Result};

use super::Agent;
use crate::{Daemon, output_of, sluice_binary, tool};

/// It has a mount namespace of its own, as a container would. Dropping it kills it.
pub struct Newcomer<'a> {
    agent: &'a Agent,
    pub process: Daemon,
}

impl Agent {
    /// Starts Sluice, or another build of it, with more `flags`, and waits for nothing.
    pub fn newcomer(&self, build: Option<&Path>, flags: &[&str]) -> Result<Newcomer<'_>> {
        let usual = self.command(build)?.context("the node has no proxy")?;
        let mut command = Command::new(tool("unshare")?);
        command.arg("--mount").arg(usual.get_program());
        command.args(usual.get_args()).args(flags);
        Ok(Newcomer {
            agent: self,
            process: self.node.enter(|| Daemon::spawn(&mut command, &self.log))?,
        })
    }

    /// Replaces the agent as a DaemonSet does: the old one is stopped once the new one is ready.
    pub fn upgrade(&self, flags: &[&str]) -> Result<()> {
        self.newcomer(None, flags)?.succeed()
    }

    /// Runs the readiness probe of the agent's container.
    pub fn probe(&self) -> Result<()> {
        probe(self.pid()?)
    }
}

impl Newcomer<'_> {
    pub fn probe(&self) -> Result<()> {
        probe(self.process.pid())
    }

    pub fn await_ready(&mut self) -> Result<()> {
        let pid = self.process.pid();
        let mounts_of = |process: &str| anyhow::Ok(read_link(format!("/proc/{process}/ns/mnt"))?);
        let nodes = self.agent.node.enter(|| mounts_of("thread-self"))?;
        self.process.await_ready("the newcomer", || {
            // Until `unshare` has moved it, the probe would be the old agent's.
            let has_moved = mounts_of(&pid.to_string())? != nodes;
            anyhow::ensure!(has_moved, "it has not started yet");
            probe(pid)
        })
    }

    /// Once this is ready, stops the old agent and takes its place.
    pub fn succeed(mut self) -> Result<()> {
        self.await_ready()?;
        let old = self.agent.process().replace(self.process);
        old.map_or(Ok(()), |old| old.terminate().map(drop))
    }
}

fn probe(pid: u32) -> Result<()> {
    let mut command = Command::new(tool("nsenter")?);
    command.args(["--mount", "--target", &pid.to_string()]);
    output_of(command.arg(sluice_binary()?).arg("ready"), "").map(drop)
}
