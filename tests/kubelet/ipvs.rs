//! The move of a node from IPVS mode, and back. That node is the first, and a guest.

use anyhow::{Context, Result, ensure};

use crate::{cluster::Cluster, journeys::AGENTS, moves::Move};

pub fn drains(cluster: &Cluster) -> Result<()> {
    let journey = Move::prepare(cluster, &["ipvs", "iptables"])?;
    let host = cluster.pod_on(0, "app=host");
    let read = |file| cluster.run(&format!("kubectl exec {host} -- cat /proc/net/{file}"));
    let opened_by_ipvs = || connections_in(&read("ip_vs_stats_percpu")?);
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

/// Adds up the CPUs' rows, because the kernel's own total, in the row `~`, lags by up to two seconds.
fn connections_in(statistics: &str) -> Result<u64> {
    let (cpus, _) = statistics.split_once('~').context("no total")?;
    let rows = cpus.trim().lines().skip(2);
    let counts = rows.map(|row| row.split_whitespace().nth(1).context("no count"));
    counts
        .map(|count| Ok(u64::from_str_radix(count?, 16)?))
        .sum()
}
