//! A move under Calico's `NFTablesMode: Auto`. Felix restarts onto its other dataplane as soon as its
//! check of kube-proxy's mode has another result, so the test makes that check throughout.

use anyhow::{Result, ensure};
use lab::Machine;
use serde_json::Value;

use crate::{cluster::Cluster, moves::Move, traffic::Poller};

pub fn felix_sees_no_change(cluster: &Cluster) -> Result<()> {
    let journey = Move::prepare(cluster, &["nftables"; 2])?;
    let (with_calico, without) = (cluster.nodes[0].network()?, cluster.nodes[1].network()?);
    with_calico.run("nft add table ip calico")?;
    let check = || {
        ensure!(is_in_nftables_mode(with_calico)?, "Felix would restart");
        Ok(())
    };
    let felix: Poller = ("Felix's check".into(), Box::new(check));
    journey.workloads.under_load([felix], || {
        journey.step("the move", Move::finish)?;
        ensure!(
            !is_in_nftables_mode(without)?,
            "the check sees no move at all"
        );
        journey.step("the way back", |it| it.undo(&[1]))?;
        journey.step("the second move", Move::finish)?;
        journey.step("the manual's uninstall", Move::uninstall)
    })
}

/// As `KubeProxyNftablesEnabledFn` in Calico's `felix/nftables/utils.go` has it.
fn is_in_nftables_mode(node: &Machine) -> Result<bool> {
    for family in ["ip", "ip6"] {
        let listing: Value = node
            .run(&format!("nft --json list chains {family}"))?
            .parse()?;
        let mut objects = listing["nftables"].as_array().into_iter().flatten();
        if objects.any(|object| object["chain"]["table"] == "kube-proxy") {
            return Ok(true);
        }
    }
    Ok(false)
}
