//! The agent as a process: what it may do, and what happens without it.

mod conditions;

use std::fs;

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Machine, Network, Protocol, Scenario, Shape};
use serde_json::json;

use crate::support::survey::all_reach;

pub fn scenarios() -> Vec<Scenario> {
    fn on_any_network(shape: Shape) -> bool {
        shape.network == Network::Routed
    }
    fn sluice_on_any_network(shape: Shape) -> bool {
        shape.is_sluice() && on_any_network(shape)
    }
    let mut scenarios = vec![
        Scenario::new(traffic_outlives_the_agent)
            .only(|shape| matches!(shape.network, Network::Routed | Network::Vxlan)),
        Scenario::new(restart_catches_up_with_the_api)
            .only(on_any_network)
            .in_one_family(),
        Scenario::new(agent_has_three_capabilities)
            .only(sluice_on_any_network)
            .in_one_family(),
        Scenario::new(odd_objects_harm_no_others)
            .only(on_any_network)
            .in_one_family(),
    ];
    scenarios.extend(conditions::scenarios());
    scenarios
}

fn traffic_outlives_the_agent(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let to = web.at(Frontend::LoadBalancer);
    let mut held = clients
        .map(|client| client.connect(to))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let mut old_and_new_flows_work = || {
        held.iter_mut()
            .try_for_each(|flow| flow.ask()?.answered_by(&backend).map(drop))?;
        all_reach(lab, &clients, &web, &backend)
    };

    lab.node(0).agent.kill()?;
    old_and_new_flows_work().context("with the agent killed")?;
    lab.node(0).agent.start()?;
    lab.settle()?;
    old_and_new_flows_work().context("after its restart")
}

fn restart_catches_up_with_the_api(lab: &Lab) -> Result<()> {
    let client = lab.add_pod("client", 0)?;
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let changed = lab
        .publish(lab.service("changed").backends(&[&old]))?
        .backends(&[&new]);
    let deleted = lab.publish(lab.service("deleted").backends(&[&old]))?;
    let added = lab.service("added").backends(&[&new]);

    lab.node(0).agent.stop()?;
    lab.apply(&changed)?;
    lab.apply(&added)?;
    lab.delete_object(&deleted.object())?;
    lab.node(0).agent.start()?;
    lab.settle()?;

    client.reaches(changed.cluster_ip(), &new)?;
    client.reaches(added.cluster_ip(), &new)?;
    let outcome = client.glance(Protocol::Tcp, deleted.cluster_ip())?;
    ensure!(
        outcome.answer().is_err(),
        "the deleted Service still answers"
    );
    Ok(())
}

/// Every other scenario shows that these are enough.
fn agent_has_three_capabilities(lab: &Lab) -> Result<()> {
    const NET_ADMIN: u64 = 1 << 12;
    const PERFMON: u64 = 1 << 38;
    const BPF: u64 = 1 << 39;

    let status = fs::read_to_string(format!("/proc/{}/status", lab.node(0).agent.pid()?))?;
    for set in ["CapEff:", "CapPrm:", "CapBnd:"] {
        let mask = status
            .lines()
            .find_map(|line| line.strip_prefix(set))
            .context(set)?;
        let mask = u64::from_str_radix(mask.trim(), 16)?;
        ensure!(mask == NET_ADMIN | PERFMON | BPF, "{set} {mask:#x}");
    }
    Ok(())
}

/// The API server accepts all of these.
fn odd_objects_harm_no_others(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let odd = lab.service("odd").exposed().backends(&[&backend]);
    let (mut service, mut portless) = (odd.object(), odd.slice(lab.family));
    service["spec"]["externalIPs"] = json!(["198.019.0.1"]);
    portless["ports"] = json!([{ "name": "tcp" }]);
    let mut by_name = odd.slice(lab.family);
    by_name["metadata"]["name"] = "odd-by-name".into();
    by_name["addressType"] = "FQDN".into();
    by_name["endpoints"] = json!([{ "addresses": ["backend.example"] }]);
    [service, portless, by_name]
        .iter()
        .try_for_each(|object| lab.apply_object(object))?;

    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    client.reaches(web.cluster_ip(), &backend)
}
