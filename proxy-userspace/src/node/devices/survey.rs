//! What an agent would find on the node's devices. It changes nothing.

use std::fs;

use anyhow::Result;
use aya::programs::ProgramInfo;

use super::{Options, foreign::HookScan, placement::Placement};
use crate::{
    bpf::pins,
    linux::{classic::Classic, links::Watcher},
};

pub struct Finding {
    pub device: String,
    /// Why it would get no program, or empty.
    pub problem: &'static str,
    /// Who else is on its hooks, or empty.
    pub guard: String,
}

pub fn survey() -> Result<Vec<Finding>> {
    let network = Watcher::start()?.network;
    let pinned = fs::read_dir(pins::programs()).into_iter().flatten();
    let ours: Vec<_> = pinned
        .filter_map(|pin| Some(ProgramInfo::from_pin(pin.ok()?.path()).ok()?.id()))
        .collect();
    let mut scan = HookScan::default();
    scan.read_classic(&mut Classic::open()?)?;
    scan.read_tcx(&network, &ours);
    let findings = network.links.iter().map(|(&index, link)| Finding {
        device: link.name.clone(),
        problem: Placement::of(&network, link, &Options::default()).problem,
        guard: scan.guard(&network, index).reason,
    });
    Ok(findings.collect())
}
