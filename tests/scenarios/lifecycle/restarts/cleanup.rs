//! `sluice cleanup` leaves a node as it was.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::{Lab, Scenario, UPLINK, tool};

use crate::support::{
    kernel::{becomes, tcx_chain},
    shell::run_script,
    traffic::Stage,
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(cleanup_leaves_the_node_as_it_was)
            .widened()
            .only(super::with_xdp)
            .in_one_family()
            .spoils_cluster(),
        Scenario::new(cleanup_removes_filters_that_have_outlasted_the_pins)
            .only(lab::Shape::is_default)
            .on_manifests()
            .in_one_family()
            .spoils_cluster(),
    ]
}

/// Everything on the first node that Sluice could change, line by line.
pub struct Snapshot<'a> {
    lab: &'a Lab,
    lines: Vec<String>,
}

impl<'a> Snapshot<'a> {
    /// For a node that has no Sluice.
    pub fn take(lab: &'a Lab) -> Result<Self> {
        lab.node(0).unplug_dropped_pods();
        let lines = describe(lab)?;
        let leftover =
            ["sluice", "SLUICE", "xdp"].map(|word| lines.iter().find(|line| line.contains(word)));
        ensure!(leftover == [None; 3], "{leftover:?}");
        Ok(Self { lab, lines })
    }

    fn changes(&self) -> Result<Vec<String>> {
        let now = describe(self.lab)?;
        let only_in = |one: &[String], other: &[String]| -> Vec<_> {
            let lines = one.iter().filter(|line| !other.contains(line));
            lines.cloned().collect()
        };
        Ok([only_in(&now, &self.lines), only_in(&self.lines, &now)].concat())
    }

    pub fn is_restored(&self) -> Result<()> {
        let changes = self.changes()?;
        ensure!(changes.is_empty(), "these differ:\n{}", changes.join("\n"));
        Ok(())
    }
}

fn describe(lab: &Lab) -> Result<Vec<String>> {
    // A bridge's timers run down by themselves.
    let script = "ip -d link | sed -E 's/_timer +[0-9.]+/_timer/g'; \
        ip -o address; tc qdisc; ip -4 rule; ip -6 rule; \
        ip -4 route show table all; ip -6 route show table all; find /sys/fs/bpf; nft -s list ruleset; \
        for device in $(ls /sys/class/net); do \
            tc filter show dev $device ingress; tc filter show dev $device egress; \
        done; \
        grep -r '' /proc/sys/net/netfilter /proc/sys/net/ipv4/conf /proc/sys/net/ipv4/ip_* \
            | grep -v nf_conntrack_count";
    let mut lines: Vec<_> = run_script(lab.node(0), script)?
        .lines()
        .map(str::to_owned)
        .collect();
    for hook in [
        aya::programs::TcAttachType::Ingress,
        aya::programs::TcAttachType::Egress,
    ] {
        for device in ["lo", UPLINK] {
            lines.extend(tcx_chain(lab.node(0), device, hook)?);
        }
    }
    Ok(lines)
}

fn cleanup_leaves_the_node_as_it_was(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    node.agent.stop()?;
    node.sluice("cleanup")?;
    // What the first cleanup may have missed is set back by hand. This qdisc is another's.
    node.sysctl(&[(
        "net/netfilter/nf_conntrack_tcp_timeout_established",
        "432001",
    )])?;
    node.run(&format!("tc qdisc add dev {} clsact", stage.client.link()))?;
    let before = Snapshot::take(lab)?;

    let install = |flags| {
        node.agent.start_with(flags)?;
        let _held = stage.hold(1)?;
        becomes("the table and the rules of iptables", &true, || {
            let changes = before.changes()?.concat();
            Ok(changes.contains("table inet sluice") && changes.contains("SLUICE"))
        })?;
        node.agent.kill()
    };
    let uninstall = || {
        node.sluice("cleanup")?;
        node.sluice("cleanup").context("a second time")?;
        before.is_restored()
    };
    install(&["--prefer-clsact"])?;
    uninstall().context("after clsact")?;
    install(&[])?;
    lab.api_server()?.while_down(uninstall)?;

    let mut kube_proxy = Command::new(tool("kube-proxy")?);
    kube_proxy.args(["--hostname-override", node.name(), "--config"]);
    node.agent
        .start_as(kube_proxy.arg(node.agent.config_file()))?;
    let other = lab.add_pod("other", 1)?;
    let web = lab.publish(stage.web.clone().backends(&[&other]))?;
    stage.client.reaches(web.cluster_ip(), &other)
}

fn cleanup_removes_filters_that_have_outlasted_the_pins(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let filters = || node.run(&format!("tc filter show dev {UPLINK} ingress"));
    node.agent.stop()?;
    node.sluice("cleanup")?;
    node.agent.start_with(&["--prefer-clsact"])?;
    node.agent.kill()?;
    node.run("rm -r /sys/fs/bpf/sluice")?;
    ensure!(filters()?.contains("sluice"), "there is no filter");
    node.sluice("cleanup")?;
    ensure!(filters()?.is_empty(), "{}", filters()?);
    Ok(())
}
