//! `sluice/weight` sets the shares of a slice's endpoints.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Result, ensure};
use lab::{Frontend, Lab, Machine, Pod, Protocol, Scenario, Service, Shape, eventually};
use serde_json::json;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(weights_hold_for_each_algorithm_and_client)
            .only(|shape| shape.is_each_fast_path() || shape.has_xdp())
            .everyday_on(Shape::is_default),
        Scenario::new(new_sticky_clients_follow_the_weights)
            .only(Shape::is_default)
            .in_one_family(),
        Scenario::new(bad_weight_is_an_event_and_the_default)
            .only(Shape::is_default)
            .in_one_family(),
    ]
}

/// Publishes the Service with a slice for each backend.
fn weigh(lab: &Lab, service: &Service, weights: &[(&Pod, &str)]) -> Result<()> {
    for (backend, weight) in weights {
        let mut slice = service.clone().backends(&[backend]).slice(lab.family);
        slice["metadata"]["name"] = format!("{}-{}", service.name(), backend.name()).into();
        slice["metadata"]["annotations"] = json!({ "sluice/weight": weight });
        lab.apply_object(&slice)?;
    }
    lab.apply_object(&service.object())?;
    lab.settle()
}

/// `nft` can load its own listing of the table, and a restarted agent would write nothing.
pub fn rules_are_sound(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let listing = node
        .run("nft list table inet sluice")?
        .replace("inet sluice", "inet copy");
    node.output(Command::new("nft").args(["--check", "-f", "-"]), &listing)?;
    eventually("verify agrees", || node.sluice("verify").map(drop))
}

fn weights_hold_for_each_algorithm_and_client(lab: &Lab) -> Result<()> {
    // A share of 30% is further than this from its 120 flows once in a hundred million runs.
    const FLOWS: usize = 400;
    const BY_CHANCE: usize = 54;

    let pod = lab.add_pod("client", 0)?;
    let (heavy, light, drained) = (
        lab.add_pod("heavy", 0)?,
        lab.add_pod("light", 1)?,
        lab.add_pod("drained", 1)?,
    );
    let web = lab.service("web").exposed();
    weigh(lab, &web, &[(&heavy, "0"), (&light, "0"), (&drained, "1")])?;
    let (mut connection, socket) = (pod.connect(web.cluster_ip())?, pod.udp(lab.family)?);
    socket.ask(web.cluster_ip())?.answered_by(&drained)?;

    let clients: [(&Machine, _); _] = [
        (&pod, Frontend::ClusterIp),
        (lab.node(0), Frontend::ClusterIp),
        (&lab.outside_client, Frontend::LoadBalancer),
    ];
    // The exact ones come first, while no flow of the others can count as load.
    for algorithm in ["round-robin", "least-connections", "random", "maglev"] {
        let web = web.clone().annotated("sluice/algorithm", algorithm);
        // The tables for these must not outlast them.
        weigh(lab, &web, &[(&heavy, "1"), (&light, "9"), (&drained, "0")])?;
        weigh(lab, &web, &[(&heavy, "63000"), (&light, "27000")])?;
        for (client, frontend) in clients {
            let counts = client.spread(Protocol::Udp, web.at(frontend), FLOWS)?;
            let margin = if algorithm == "round-robin" {
                2
            } else {
                BY_CHANCE
            };
            let is_right =
                counts.keys().eq(["heavy", "light"]) && counts["light"].abs_diff(120) <= margin;
            ensure!(is_right, "{algorithm}, from {client}: {counts:?}");
        }
        connection.ask()?.answered_by(&drained)?;
        socket.ask(web.cluster_ip())?.answered_by(&drained)?;
    }
    rules_are_sound(lab)
}

fn new_sticky_clients_follow_the_weights(lab: &Lab) -> Result<()> {
    let (heavy, light) = (lab.add_pod("heavy", 0)?, lab.add_pod("light", 0)?);
    let web = lab
        .service("web")
        .exposed()
        .with("sessionAffinity", "ClientIP");
    let web = web.annotated("sluice/algorithm", "round-robin");
    weigh(lab, &web, &[(&heavy, "3"), (&light, "1")])?;
    let mut backends = Vec::new();
    for client in [&*heavy, &*light, &lab.outside_client, &lab.outside_server] {
        backends.extend(
            client
                .spread(Protocol::Udp, web.at(Frontend::LoadBalancer), 3)?
                .into_keys(),
        );
    }
    backends.sort();
    ensure!(
        backends == ["heavy", "heavy", "heavy", "light"],
        "{backends:?}"
    );
    Ok(())
}

fn bad_weight_is_an_event_and_the_default(lab: &Lab) -> Result<()> {
    let (canary, web) = (lab.add_pod("canary", 0)?, lab.service("web"));
    weigh(lab, &web, &[(&canary, "5%")])?;
    lab.node(0).reaches(web.cluster_ip(), &canary)?;
    let rows = lab.node(0).sluice_json("backends --service web")?;
    let weights: BTreeSet<_> = rows
        .as_array()
        .into_iter()
        .flatten()
        .map(|it| it["weight"].as_u64())
        .collect();
    ensure!(weights == [Some(100)].into(), "{rows}");
    eventually("there is an Event", || {
        let events = "/api/v1/namespaces/default/events?fieldSelector=reason=AnnotationRefused";
        let events = lab.api_server()?.get(events)?["items"].to_string();
        ensure!(
            events.contains("5%") && events.contains("web-canary"),
            "{events}"
        );
        Ok(())
    })
}
