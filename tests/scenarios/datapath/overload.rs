//! No load that kube-proxy carries is refused, and no flow takes another's tuple.

mod churn;
mod floods;
mod full;
pub mod owned;
mod tuples;

use std::time::Duration;

use anyhow::Result;
use lab::{Lab, Scenario};

const PATIENCE: Duration = Duration::from_secs(5);

pub fn scenarios() -> Vec<Scenario> {
    [
        floods::scenarios(),
        full::scenarios(),
        tuples::scenarios(),
        owned::scenarios(),
        churn::scenarios(),
    ]
    .concat()
}

/// Stop the agents when done, and the lab starts the usual ones. kube-proxy has no such flag.
fn restart_with(lab: &Lab, flag: &str) -> Result<()> {
    for node in lab.nodes.iter().filter(|_| lab.shape.is_sluice()) {
        node.agent.stop()?;
        node.agent.start_with(&[flag])?;
    }
    Ok(())
}

/// Restarts on new maps, since old ones do not shrink while an earlier scenario's flows fill them.
fn shrink(lab: &Lab, max_flows: u32) -> Result<()> {
    for node in lab.nodes.iter().filter(|_| lab.shape.is_sluice()) {
        node.agent.stop()?;
        node.sluice("cleanup")?;
        node.agent
            .start_with(&[&format!("--max-flows={max_flows}")])?;
    }
    Ok(())
}

fn kill_agents(lab: &Lab) -> Result<()> {
    lab.nodes.iter().try_for_each(|node| node.agent.kill())
}
