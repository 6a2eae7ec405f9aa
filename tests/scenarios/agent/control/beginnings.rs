//! What an agent does while something that it needs is not there yet.

use anyhow::{Result, ensure};
use lab::{Frontend, Lab, Protocol, Scenario, eventually};
use proxy_common::net::Address;
use serde_json::json;

use crate::support::{
    direct_return::{direct, sees_client},
    kernel::entries,
    operator::{HEALTH_PORT, await_status, config_with, get, on_node},
    relay::{CONNECTION_EACH, Relay},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(missing_node_is_named_and_opens_no_node_port),
        Scenario::new(agent_whose_first_sync_fails_takes_no_traffic).spoils_cluster(),
        Scenario::new(first_dsr_service_is_never_masqueraded).spoils_cluster(),
    ]
}

fn missing_node_is_named_and_opens_no_node_port(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let (client, node_port) = (&lab.outside_client, web.at(Frontend::NodePort(0)));
    client.reaches(node_port, &backend)?;

    let config = config_with(lab, &json!({ "nodePortAddresses": ["primary"] }))?;
    node.agent.stop()?;
    let mut misnamed = (node.agent).newcomer(None, &[&config, "--hostname-override=nobody"])?;
    misnamed.await_ready()?;
    node.agent.logs(&["Node nobody does not exist"])?;
    ensure!(node.sluice_json("status")?["missingNode"] == "nobody");
    ensure!(node.sluice("status")?.contains("nobody does not exist"));
    node.reaches(web.cluster_ip(), &backend)?;
    let outcome = client.glance(Protocol::Tcp, node_port)?;
    ensure!(outcome.answer().is_err(), "the NodePort is open");

    drop(misnamed);
    node.agent.start()?;
    ensure!(node.sluice_json("status")?["missingNode"].is_null());
    client.reaches(node_port, &backend).map(drop)
}

fn agent_whose_first_sync_fails_takes_no_traffic(lab: &Lab) -> Result<()> {
    let (node, health) = (lab.node(0), on_node(lab, HEALTH_PORT));
    node.agent.stop()?;
    node.run("bpftool map freeze pinned /sys/fs/bpf/sluice/maps/frontends")?;
    lab.apply_object(&lab.service("late").object())?;
    let _failing = node.agent.newcomer(None, &[])?;
    await_status(lab, health, "/livez", 200)?;
    node.agent.logs(&["ERROR", "map frontends"])?;
    for _ in 0..50 {
        let reply = get(&lab.outside_client, health, "/healthz")?;
        ensure!(reply.status() == 503, "{reply:?}");
    }
    Ok(())
}

/// One Node is so large that the list of them stalls, and nothing else does.
fn first_dsr_service_is_never_masqueraded(lab: &Lab) -> Result<()> {
    let (agent, relay) = (&lab.node(0).agent, Relay::start()?);
    let metadata = json!({ "name": "large", "annotations": { "filler": "x".repeat(250_000) } });
    lab.apply_object(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": metadata }))?;
    let backend = lab.add_pod("backend", 1)?;
    agent.stop()?;
    agent.start_in(&[CONNECTION_EACH], &[&relay.flag()])?;
    relay.stall_after(200_000);

    let web = direct(lab, &backend);
    lab.apply(&web)?;
    eventually("the backend's node knows the Nodes", || {
        ensure!(entries::<Address, u8>(lab.node(1), "nodes")?.len() >= 2 * lab.nodes.len());
        Ok(())
    })?;
    let ask = || {
        let to = web.at(Frontend::LoadBalancer);
        lab.outside_client.glance(Protocol::Udp, to)?.answer()
    };
    let early = (0..3).find_map(|_| ask().ok());
    relay.recover();
    let first = early.map_or_else(|| eventually("the Service answers", ask), Ok)?;
    sees_client(lab, first.peer)
}
