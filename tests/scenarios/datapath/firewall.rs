//! NetworkPolicy engines filter on a backend's address, so a Service must be no way around them.

use anyhow::Result;
use lab::{Lab, Machine, Outcome, Scenario};

use crate::support::survey::{all_reach, survey};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(forward_rule_blocks_local_backend)
            .only(|shape| shape.keeps_netfilter() && shape.serves_neighbours()),
        Scenario::new(forward_rule_blocks_remote_backend)
            .only(|shape| shape.keeps_netfilter() && shape.serves_neighbours()),
    ]
}

fn forward_rule_blocks_local_backend(lab: &Lab) -> Result<()> {
    forward_rule_blocks_backend_on(lab, 0)
}

fn forward_rule_blocks_remote_backend(lab: &Lab) -> Result<()> {
    forward_rule_blocks_backend_on(lab, 1)
}

fn forward_rule_blocks_backend_on(lab: &Lab, node: usize) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", node)?);
    let clients: [&Machine; _] = [&pod, &lab.outside_client];
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let rule = format!("FORWARD -d {} -j DROP", backend.address(lab.family));

    lab.node(node)
        .run(&format!("{} -I {rule}", lab.family.iptables()))?;
    survey(lab, &clients, &web, |path| {
        path.client
            .glance(path.protocol, path.to)?
            .is(&Outcome::TimedOut)
    })?;

    lab.node(node)
        .run(&format!("{} -D {rule}", lab.family.iptables()))?;
    all_reach(lab, &clients, &web, &backend)
}
