//! The way back, on which the cleanup waits for a kube-proxy that is slow to start.

use std::{fs, process::Command, time::Duration};

use anyhow::{Result, ensure};
use lab::{Daemon, Lab, Scenario, Shape, scratch, sluice_binary, within};

use super::{held::Pair, settle, take_over};
use crate::support::{
    kube_proxy::Mode,
    operator::{HEALTH_PORT, await_status, on_node},
};

const CHECK_PORT: u16 = 32_700;

pub fn scenarios() -> [Scenario; 2] {
    [
        Scenario::new(cleanup_serves_until_iptables_mode_has_synced)
            .only(Shape::is_default)
            .spoils_cluster(),
        Scenario::new(cleanup_serves_until_nftables_mode_has_synced)
            .only(Shape::is_default)
            .long(),
    ]
}

fn cleanup_serves_until_iptables_mode_has_synced(lab: &Lab) -> Result<()> {
    cleanup_serves_until(lab, Mode::Iptables)
}

fn cleanup_serves_until_nftables_mode_has_synced(lab: &Lab) -> Result<()> {
    cleanup_serves_until(lab, Mode::Nftables)
}

fn cleanup_serves_until(lab: &Lab, mode: Mode) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("client", 0)?);
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let web = lab.service("web").dual_stack().backends(&[&old]);
    let local = lab.service("local").exposed().backends(&[&pod]);
    let local =
        (local.with("externalTrafficPolicy", "Local")).with("healthCheckNodePort", CHECK_PORT);
    lab.apply(&web)?;
    lab.apply(&local)?;
    settle(lab)?;
    let mut held = Pair::open(&pod, web.cluster_ip())?;
    node.agent.stop()?;
    if mode == Mode::Iptables {
        // kube-proxy makes this chain before it has heard of any Service.
        for program in ["iptables", "ip6tables"] {
            node.run(&format!("{program} -t nat -N KUBE-SERVICES"))?;
        }
    }

    let mut command = Command::new(sluice_binary()?);
    command
        .args([
            "cleanup",
            "--after-kube-proxy",
            "--",
            "--fast-path=established",
        ])
        .arg(format!("--config={}", node.agent.config_file().display()))
        .arg(format!("--hostname-override={}", node.name()));
    let log = scratch(&format!("cleanup-{mode:?}"))?.join("log");
    let mut cleanup = node.enter(|| Daemon::spawn(&mut command, &log))?;
    lab.apply(&web.clone().backends(&[&new]))?;
    cleanup.await_ready("the cleanup's agent", || {
        pod.reaches(web.cluster_ip(), &new)
    })?;
    held.tcp_goes_on()?;
    let is_healthy = |port| await_status(lab, on_node(lab, port), "/healthz", 200).map(drop);
    [HEALTH_PORT, CHECK_PORT]
        .into_iter()
        .try_for_each(is_healthy)?;

    node.agent.start_as(&mut mode.command(lab, "kube-proxy")?)?;
    let mut lost = Ok(());
    within(Duration::from_mins(1), "the cleanup ends", || {
        if lost.is_ok() {
            lost = pod.reaches(web.cluster_ip(), &new);
        }
        ensure!(cleanup.ensure_running().is_err(), "it runs");
        Ok(())
    })?;
    lost?;
    [HEALTH_PORT, CHECK_PORT]
        .into_iter()
        .try_for_each(is_healthy)?;
    let tables = node.run("nft list tables")?;
    let said = fs::read_to_string(log)?;
    ensure!(!tables.contains("sluice"), "{tables}{said}");
    pod.reaches(web.cluster_ip(), &new)?;
    held.tcp_goes_on()?;

    node.agent.stop()?;
    take_over(lab)
}
