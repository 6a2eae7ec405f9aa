//! `sluice verify`: compares the Service maps and the netfilter rules with what a fresh agent would
//! write on an empty node.

mod netfilter;

use std::{
    collections::BTreeSet,
    io::Write,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::as_agent::{self, Arguments, Objects};
use crate::{
    agent::{KernelPathOptions, LocalServices},
    bpf::maps::Maps,
    cli::inspect::output::{Format, Row},
    config::Config,
    services::{
        facts::{self, Difference, Facts},
        memory::{self, Memory},
        reconcile::{Reconciler, store::Stores},
    },
};

/// A change that is on its way to the kernel is no difference, so one must be seen twice.
const SECOND_LOOK: Duration = Duration::from_millis(500);

impl Row for Difference {
    const HEADINGS: &[&str] = &["SERVICE", "ENTRY", "EXPECTED", "FOUND"];

    fn cells(&self) -> Vec<String> {
        let or_blank = |text: &Option<String>| text.clone().unwrap_or_default();
        vec![
            or_blank(&self.service),
            self.entry.clone(),
            or_blank(&self.expected),
            or_blank(&self.found),
        ]
    }
}

/// Returns whether they agree.
pub fn run(Arguments { flags, output }: &Arguments, out: &mut dyn Write) -> Result<bool> {
    let mut config = flags.config()?;
    let maps = Maps::open()?;
    config.fast_path = maps.settings()?.fast_path;
    let kernel = Stores::from(&maps);
    let differences = as_agent::block_on(async {
        let objects = Objects::open(&mut config).await?;
        let first = compare(&config, &objects, &kernel).await?;
        if first.is_empty() {
            return anyhow::Ok(Vec::new());
        }
        tokio::time::sleep(SECOND_LOOK).await;
        let second = compare(&config, &objects, &kernel).await?.into_iter();
        Ok(second.filter(|it| first.contains(it)).collect())
    })?;
    if differences.is_empty() && output.format == Format::Table {
        writeln!(out, "The maps and the rules agree with the objects.")?;
    } else {
        output.list(&differences, out)?;
    }
    Ok(differences.is_empty())
}

async fn compare(
    config: &Config,
    objects: &Objects,
    kernel: &Stores,
) -> Result<BTreeSet<Difference>> {
    // An agent keeps the nodes for a while after the last direct server return.
    let nodes = Memory::copy_of(&*kernel.nodes)?;
    let mut cluster = objects
        .list(&config.rules.node_name, !nodes.is_empty())
        .await?;
    cluster.set_silent(facts::silent(kernel)?, &mut BTreeSet::new());
    let node_state = as_agent::node_state(config, &cluster)?;
    let found = Facts::of(kernel)?;

    let [written, read] = memory::stores(nodes);
    let mut local = LocalServices::default();
    for name in cluster.service_names() {
        local.update(name, &cluster, &node_state);
    }
    let touched = cluster.service_names().cloned().collect();
    let report =
        Reconciler::adopt(written)?.sync(&cluster, touched, node_state.clone(), Instant::now());
    let mut differences = Facts::of(&read)?.differences(found);

    let options = KernelPathOptions::of(config);
    let node = options.node(&node_state, report.wants_peers);
    let rules = options.iptables(&node, local.health_check_ports());
    differences.extend(netfilter::differences(&report.routes, node, &rules)?);
    Ok(differences)
}
