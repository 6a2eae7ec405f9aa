//! The move of a node from IPVS mode, and back. That node is the first, and a guest.

use anyhow::{Context, Result, ensure};

use crate::{cluster::Cluster, journeys::AGENTS, moves::Move};

pub fn drains(cluster: &Cluster) -> Result<()> {
    let journey = Move::prepare(cluster, &["ipvs", "iptables"])?;
    let host = cluster.pod_on(0, "app=host");
    let read = |file| cluster.run(&format!("kubectl exec {host} -- cat /proc/net/{file}"));
    let opened_by_ipvs = || {
        let totals = read("ip_vs_stats")?;
        let count = totals
            .lines()
            .nth(2)
            .and_then(|it| it.split_whitespace().next());
        anyhow::Ok(u64::from_str_radix(count.context("no totals")?, 16)?)
    };
    let takes_new_flows = || {
        let before = opened_by_ipvs()?;
        journey.workloads.are_balanced()?;
        anyhow::Ok(opened_by_ipvs()? > before)
    };
    ensure!(takes_new_flows()?, "IPVS does not serve the node");

    journey.step("the move", |it| {
        it.workloads.holding(|| {
            it.canary()?;
            it.await_log(0, AGENTS, "IPVS is draining")?;
            ensure!(!takes_new_flows()?, "IPVS still takes new flows");
            ensure!(
                read("ip_vs_conn")?.contains("ESTABLISHED"),
                "nothing drains"
            );
            Ok(())
        })?;
        it.await_log(0, AGENTS, "IPVS has drained")?;
        let left = read("ip_vs")? + &read("dev")?;
        ensure!(
            !left.contains("\nTCP ") && !left.contains("kube-ipvs0"),
            "{left}"
        );
        Ok(())
    })?;
    journey.step("the way back", |it| it.undo(&[]))?;
    ensure!(takes_new_flows()?, "IPVS does not serve the node again");
    Ok(())
}
