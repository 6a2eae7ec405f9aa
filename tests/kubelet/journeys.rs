//! What an operator does with Sluice, from the first day to the last.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    cluster::Cluster,
    manual::commands,
    node::Node,
    traffic::{Client, DNS_PORT, Poller},
    workloads::Workloads,
};

pub const AGENTS: &str = "app.kubernetes.io/component=agent";
const LIBERAL: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal";

pub fn lifetime(cluster: &Cluster) -> Result<()> {
    write_values(cluster)?;
    let [install] = commands("install.md", "Install")?;
    let status = cluster.run(&install)?;
    ensure!(status.contains("eth0"), "{status}");
    cluster.nodes.iter().try_for_each(is_prepared)?;

    let workloads = Workloads::start(cluster)?;
    survive_a_rollout(cluster, &workloads).context("in a rollout")?;
    let health: Poller = (
        "the health-check NodePorts".into(),
        Box::new(|| workloads.have_healthy_nodes()),
    );
    let upgrades = || workloads.polling(|| workloads.holding(|| upgrade(cluster)));
    (workloads.under_load([health], upgrades)).context("in an upgrade")?;
    for node in cluster.every_node() {
        let sluice = format!("kubectl exec {} -- sluice", cluster.pod_on(node, AGENTS));
        has_used_the_fast_path(&cluster.run(&format!("{sluice} status -o json"))?.parse()?)?;
        cluster.run(&format!("{sluice} verify"))?;
    }

    let [uninstall] = commands("install.md", "Uninstall")?;
    cluster.run(&uninstall)?;
    cluster.nodes.iter().try_for_each(is_clean)?;
    let leftovers = "kubectl get pods,daemonsets,configmaps,serviceaccounts,clusterroles \
        --namespace=kube-system --output=name";
    cluster.await_output(leftovers, |names| !names.contains("sluice"))?;
    for [.., node_port] in &workloads.clients {
        ensure!(node_port.ask().is_err(), "{} still answers", node_port.name);
    }
    Ok(())
}

pub fn write_values(cluster: &Cluster) -> Result<()> {
    let [values] = commands("install.md", "Write the values")?;
    cluster.run(&values)?;
    // The default would size the conntrack table of the real machine. The sysctl shows who has been here.
    cluster.run("echo '  conntrack: {maxPerCore: 0, tcpBeLiberal: true}' >> sluice.yaml")?;
    Ok(())
}

fn is_liberal(node: &Node) -> Result<bool> {
    (node.network()?).enter(|| Ok(fs::read_to_string(LIBERAL)?.trim() == "1"))
}

/// The agent can do neither of these for itself.
fn is_prepared(node: &Node) -> Result<()> {
    ensure!(node.path("/sys/fs/bpf/sluice").is_dir(), "no pins");
    ensure!(is_liberal(node)?, "conntrack is not set up");
    Ok(())
}

fn has_used_the_fast_path(status: &Value) -> Result<()> {
    let mut counters = status["counters"].as_array().into_iter().flatten();
    let has_counted = |counter: &Value| counter["name"] == "shortcut_tc" && counter["count"] != 0;
    ensure!(counters.any(has_counted), "no shortcut in {status}");
    Ok(())
}

pub fn is_clean(node: &Node) -> Result<()> {
    let (name, network) = (&node.name, node.network()?);
    ensure!(!node.path("/sys/fs/bpf/sluice").exists(), "{name} has pins");
    ensure!(!is_liberal(node)?, "a sysctl is left on {name}");
    for listing in ["ip -brief link", "nft list ruleset"] {
        let found = network.run(listing)?;
        ensure!(
            !found.to_lowercase().contains("sluice"),
            "{name} has {found}"
        );
    }
    Ok(())
}

fn survive_a_rollout(cluster: &Cluster, workloads: &Workloads) -> Result<()> {
    cluster.apply(include_str!("dns.yaml"))?;
    let old = cluster.settled_pods("deployment", "dns")?;
    let frontend = (cluster.cluster_ip("dns")?, DNS_PORT).into();
    let mut flows = Vec::new();
    for [pod, ..] in &workloads.clients {
        let resolver = Client {
            frontend,
            ..pod.clone()
        };
        let first = cluster.eventually("CoreDNS answers", || resolver.ask())?;
        ensure!([first] == *old, "{first} answers, not {old:?}");
        flows.push(resolver.connect()?);
    }
    let pollers = flows.iter_mut().map(|flow| -> Poller {
        (
            "DNS from one port".into(),
            Box::new(|| flow.ask().map(drop)),
        )
    });
    workloads.under_load(pollers, || {
        workloads.polling(|| {
            cluster.run("kubectl rollout restart deployment/dns")?;
            workloads.replace_backends()?;
            cluster.settled_pods("deployment", "dns").map(drop)
        })
    })?;
    let new = cluster.settled_pods("deployment", "dns")?;
    for flow in &mut flows {
        let last = flow.ask()?;
        ensure!([last] == *new && new != old, "{last} answers, not {new:?}");
    }
    Ok(())
}

/// A good upgrade, then one that cannot start, and the way back from it.
fn upgrade(cluster: &Cluster) -> Result<()> {
    let [upgrade, roll_back] = commands("install.md", "Upgrade")?;
    let agents = format!("kubectl get pods --namespace=kube-system --selector={AGENTS}");
    let settled = || {
        cluster.await_pods(AGENTS, &cluster.every_node())?;
        cluster.run(&format!("{agents} --output=name"))
    };
    let first = settled()?;
    cluster.run("echo '  bindAddressHardFail: true' >> sluice.yaml")?;
    cluster.run(&upgrade)?;
    let second = settled()?;
    ensure!(
        first.lines().all(|pod| !second.contains(pod)),
        "a pod was not replaced"
    );

    // This agent runs, and shares the health port, but never hears from an API server.
    cluster.run(
        "helm upgrade sluice helm/sluice --namespace kube-system --reuse-values \
            --set apiServer.port=1 --set config.configSyncPeriod=9m",
    )?;
    cluster.await_output(
        "kubectl get events --namespace=kube-system --field-selector=reason=Unhealthy \
            --output='jsonpath={.items[*].count}'",
        // More refusals than any healthy start has had.
        |counts| counts.split(' ').any(|it| it.parse().unwrap_or(0) > 4),
    )?;
    let halted = cluster.run(&agents)?;
    let counts = ["0/1", "1/1"].map(|state| halted.matches(state).count());
    ensure!(counts == [1, cluster.nodes.len()], "{halted}");
    for pod in second.lines() {
        let old = cluster.run(&format!(
            "kubectl get {pod} --namespace=kube-system --output=yaml"
        ))?;
        ensure!(old.contains("bindAddressHardFail") && !old.contains("Period: 9m"));
    }
    cluster.run(&roll_back)?;
    ensure!(settled()? == second, "a good pod went");
    Ok(())
}
