//! What the annotations have the agent keep in the maps, while nodes come and go.

use std::{collections::BTreeSet, net::IpAddr, ops::Range};

use anyhow::{Result, ensure};
use lab::{Family, Lab, Scenario, address::Addresses, eventually};
use proxy_common::{
    balance::Algorithm,
    net::Address,
    service::{BackendKey, Service, ServiceId},
};
use serde_json::{Value, json};

use crate::support::{
    contents::{contents, equal_a_fresh_starts},
    kernel::entries,
    operator::{metric, restart_with},
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(unknown_algorithm_is_an_event_and_the_default),
        // These leave the nodes watched.
        Scenario::new(departed_nodes_leave_nothing).spoils_cluster(),
        Scenario::new(homes_come_from_manifests_too)
            .on_manifests()
            .spoils_cluster(),
    ]
}

fn unknown_algorithm_is_an_event_and_the_default(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    restart_with(lab, &json!({}), &["--algorithm=round-robin"])?;
    let web = lab.service("web").backends(&[&backend]);
    let web = lab.publish(web.annotated("sluice/algorithm", "fastest"))?;
    client.reaches(web.cluster_ip(), &backend)?;
    let ports = entries::<ServiceId, Service>(lab.node(0), "services")?;
    ensure!(
        ports
            .iter()
            .all(|(_, port)| port.algorithm == Algorithm::ROUND_ROBIN)
    );
    eventually("there is an Event", || {
        let events = "/api/v1/namespaces/default/events?fieldSelector=reason=AnnotationRefused";
        let events = lab.api_server()?.get(events)?;
        ensure!(events["items"].to_string().contains("fastest"), "{events}");
        Ok(())
    })?;

    let web = web.backends(&[&client, &backend]);
    lab.publish(web.annotated("sluice/algorithm", "maglev"))?;
    let count = |map: &str| {
        let is_webs = |line: &&String| line.starts_with(map) && line.contains("web:");
        anyhow::Ok(contents(lab)?.iter().filter(is_webs).count())
    };
    // Two backends take one page, for each of two ports.
    ensure!(count("maglev")? == 2);
    lab.node(0).agent.stop().map(drop)
}

/// Node `n` is on one of four subnets.
fn addresses_of(n: u8) -> Addresses {
    Addresses {
        v4: [172, 20 + n % 4, 0, n].into(),
        v6: [0xfd00, 0x20 + u16::from(n % 4), 0, 0, 0, 0, 0, n.into()].into(),
    }
}

fn node(n: u8) -> Value {
    let addresses = Family::BOTH
        .map(|family| json!({ "type": "InternalIP", "address": addresses_of(n).get(family) }));
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": format!("passing-{n}") },
        "status": { "addresses": addresses },
    })
}

/// A Service with direct server return, and an endpoint on each of `nodes`.
fn publish_on(lab: &Lab, nodes: Range<u8>) -> Result<()> {
    let web = lab
        .service("web")
        .exposed()
        .annotated("sluice/forwarding", "dsr");
    let mut slice = web.slice(Family::V4);
    let endpoint =
        |n| json!({ "addresses": [format!("10.244.200.{n}")], "nodeName": format!("passing-{n}") });
    slice["endpoints"] = nodes.map(endpoint).collect();
    lab.apply_object(&slice)?;
    lab.apply_object(&web.object())
}

fn await_nodes(lab: &Lab, present: Range<u8>) -> Result<()> {
    let homes: BTreeSet<IpAddr> = present.clone().map(|n| addresses_of(n).v4.into()).collect();
    let all = present
        .map(addresses_of)
        .chain(lab.nodes.iter().map(|node| node.addresses()));
    let all: BTreeSet<_> = all
        .flat_map(|it| Family::BOTH.map(|family| it.get(family)))
        .collect();
    eventually("the maps know of the present nodes alone", || {
        let known = entries::<Address, u8>(lab.node(0), "nodes")?
            .into_iter()
            .map(|(it, _)| it.ip());
        let known: BTreeSet<_> = known.collect();
        ensure!(
            known == all,
            "nodes: {:?}",
            known.symmetric_difference(&all).collect::<Vec<_>>()
        );
        let known = entries::<BackendKey, Address>(lab.node(0), "homes")?
            .into_iter()
            .map(|(_, it)| it.ip());
        let known: BTreeSet<_> = known.collect();
        ensure!(
            known == homes,
            "homes: {:?}",
            known.symmetric_difference(&homes).collect::<Vec<_>>()
        );
        Ok(())
    })
}

/// The slice goes on naming the nodes that have left, as a late one would.
fn departed_nodes_leave_nothing(lab: &Lab) -> Result<()> {
    const SYNCS: &str = r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;

    let agent = &lab.node(0).agent;
    let join = |mut nodes: Range<u8>| nodes.try_for_each(|n| lab.apply_object(&node(n)));
    let leave = |mut nodes: Range<u8>| nodes.try_for_each(|n| lab.delete_object(&node(n)));
    join(0..50)?;
    lab.settle()?;
    ensure!(entries::<Address, u8>(lab.node(0), "nodes")?.is_empty());

    publish_on(lab, 0..200)?;
    join(50..120)?;
    leave(0..40)?;
    await_nodes(lab, 40..120)?;

    agent.kill()?;
    leave(40..100)?;
    join(120..200)?;
    agent.start()?;
    await_nodes(lab, 100..200)?;
    leave(100..180)?;
    await_nodes(lab, 180..200)?;

    // The departure shows that the updates before it have been read.
    let syncs = metric(lab, SYNCS)?;
    for n in 180..200 {
        let mut node = node(n);
        node["status"]["conditions"] = json!([{ "type": "Ready", "status": "True" }]);
        lab.apply_object(&node)?;
    }
    leave(180..181)?;
    await_nodes(lab, 181..200)?;
    let syncs = metric(lab, SYNCS)? - syncs;
    ensure!(syncs < 3.0, "status updates caused {syncs} syncs");

    equal_a_fresh_starts(lab)
}

fn homes_come_from_manifests_too(lab: &Lab) -> Result<()> {
    (1..4).try_for_each(|n| lab.apply_object(&node(n)))?;
    publish_on(lab, 1..4)?;
    await_nodes(lab, 1..4)?;
    lab.delete_object(&node(1))?;
    await_nodes(lab, 2..4)
}
