//! The map of live flows is full, and nothing in it may be evicted.

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Network, Proxy, Scenario, eventually};
use proxy_common::{flow::Flow, net::Tuple};

use super::{owned::await_ownership, shrink};
use crate::support::kernel::entries;

const MAX_FLOWS: usize = 128;
const BATCH: usize = 40;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(flows_beyond_a_full_table_take_the_kernel_path)
            .only(|shape| (shape.network, shape.proxy) == (Network::Routed, Proxy::SLUICE_ALL))
            .in_one_family(),
    ]
}

/// The agent never hands a flow that `all` has masqueraded to conntrack, so these stay.
fn flows_beyond_a_full_table_take_the_kernel_path(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    shrink(lab, MAX_FLOWS.try_into()?)?;
    let mut held = Vec::new();
    let mut open_more = || {
        (0..BATCH).try_for_each(|_| {
            let connection = lab.outside_client.connect(web.at(Frontend::NodePort(0)));
            held.push(connection.with_context(|| format!("after {} flows", held.len()))?);
            anyhow::Ok(())
        })
    };
    // Until then the programs open no flow, and the loop below would use up its descriptors.
    await_ownership(lab, &lab.outside_client, web.at(Frontend::NodePort(0)))?;
    eventually("the table is full", || {
        if let Err(error) = open_more() {
            return Ok(Err(error));
        }
        let records = entries::<Tuple, Flow>(node, "flows")?.len();
        ensure!(records == MAX_FLOWS, "it has {records} records");
        Ok(open_more())
    })??;
    for connection in &mut held {
        connection.ask()?.answered_by(&backend)?;
    }
    lab.nodes
        .iter()
        .try_for_each(|node| node.agent.stop().map(drop))
}
