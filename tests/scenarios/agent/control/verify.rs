//! `sluice verify`.

use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Scenario, Shape, eventually, sluice_binary};
use proxy_common::net::{L4Addr, Protocol};
use serde_json::{Value, json};

use super::drift::delete;
use crate::support::{contents::contents, operator::await_idle};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(verify_names_each_difference),
        Scenario::new(verify_names_each_difference).on_manifests(),
        Scenario::new(verify_names_changes_to_the_rules)
            .on_manifests()
            .only(Shape::is_default)
            .in_one_family(),
        // It leaves the nodes watched.
        Scenario::new(verify_agrees_with_every_kind_of_service).spoils_cluster(),
    ]
}

/// Whether it succeeds, and what it prints.
fn verify(lab: &Lab, format: &str) -> Result<(bool, String)> {
    let node = lab.node(0);
    let mut command = Command::new(sluice_binary()?);
    command.args([
        "verify",
        "-o",
        format,
        "--hostname-override",
        node.name(),
        "--config",
    ]);
    command.arg(node.agent.config_file());
    if let Ok(folder) = lab.manifests() {
        command.arg("--manifests").arg(folder);
    }
    let output = node.enter(|| Ok(command.output()?))?;
    ensure!(
        !output.stdout.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok((output.status.success(), String::from_utf8(output.stdout)?))
}

fn agrees(lab: &Lab) -> Result<()> {
    let (has_succeeded, text) = verify(lab, "json")?;
    ensure!(has_succeeded && text.trim() == "[]", "{text}");
    Ok(())
}

fn verify_agrees_with_every_kind_of_service(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    for (algorithm, policy) in [
        ("round-robin", "Cluster"),
        ("least-connections", "Cluster"),
        ("maglev", "Local"),
    ] {
        let web = lab
            .service(algorithm)
            .exposed()
            .dual_stack()
            .backends(&[&far]);
        let web = web
            .annotated("sluice/algorithm", algorithm)
            .annotated("sluice/forwarding", "dsr")
            .with("externalTrafficPolicy", policy)
            .with("sessionAffinity", "ClientIP")
            .with("loadBalancerSourceRanges", json!(["203.0.113.0/24"]));
        // Twice, so that the lists have a history.
        let web = lab.publish(web)?;
        lab.apply(&web.backends(&[&near, &far]))?;
    }
    eventually("the maps agree", || agrees(lab))
}

fn verify_names_each_difference(lab: &Lab) -> Result<()> {
    let agent = &lab.node(0).agent;
    let (old, new) = (lab.add_pod("old", 0)?, lab.add_pod("new", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&old]))?;
    await_idle(lab)?;
    agent.stop()?;
    agrees(lab)?;

    let at = web.cluster_ip();
    delete(
        lab,
        "frontends",
        &L4Addr::new(at.ip().into(), at.port(), Protocol::UDP),
    )?;
    lab.apply(&web.backends(&[&new]))?;
    let before = contents(lab)?;
    let (has_succeeded, text) = verify(lab, "json")?;
    let rows: Vec<Value> = serde_json::from_str(&text)?;
    // For each of two ports and two pods, the maps have a backend, an endpoint and a target. The
    // table has a backend for each port, and a hairpin for each pod.
    ensure!(!has_succeeded && rows.len() == 1 + 12 + 4, "{text}");
    let [was, is] = [&old, &new].map(|pod| {
        let endpoint = pod.endpoint(lab.family);
        format!("{} . {}", endpoint.ip(), endpoint.port())
    });
    let is_moved = |row: &&Value| row["expected"] == *is && row["found"] == *was;
    ensure!(rows.iter().filter(is_moved).count() == 2, "{text}");
    for (service, entry, missing) in [
        ("default/web:udp", format!("frontend {at}/UDP"), "found"),
        (
            "default/web:tcp",
            format!("backend {}", new.endpoint(lab.family)),
            "found",
        ),
        (
            "default/web:tcp",
            format!("backend {}", old.endpoint(lab.family)),
            "expected",
        ),
    ] {
        let is_it = |row: &&Value| row["service"] == service && row["entry"] == *entry;
        let row = rows
            .iter()
            .find(is_it)
            .with_context(|| format!("no {entry} in {text}"))?;
        ensure!(row[missing].is_null(), "{row}");
    }
    let (has_succeeded, table) = verify(lab, "table")?;
    ensure!(!has_succeeded && table.lines().count() == 1 + 17, "{table}");
    ensure!(contents(lab)? == before, "it has changed the maps");

    agent.start()?;
    agrees(lab)
}

fn verify_names_changes_to_the_rules(lab: &Lab) -> Result<()> {
    let (node, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    lab.publish(lab.service("web").backends(&[&backend]))?;
    // It makes the chain, if the node lacks it.
    node.run("iptables -t nat -P OUTPUT ACCEPT")?;
    eventually("the agent's rule is in that chain", || {
        ensure!(node.run("iptables -t nat -S OUTPUT")?.contains("-A"));
        agrees(lab)
    })?;
    node.agent.stop()?;
    for (change, entry) in [
        (
            "nft flush chain inet sluice services",
            "nftables chain services",
        ),
        ("nft add chain inet sluice stray", "nftables chain stray"),
        ("iptables -t nat -F OUTPUT", "iptables"),
        ("nft delete table inet sluice", "table inet sluice"),
    ] {
        node.run(change)?;
        let (has_succeeded, text) = verify(lab, "json")?;
        let rows: Vec<Value> = serde_json::from_str(&text)?;
        let is_named = rows.iter().any(|row| row["entry"] == entry);
        ensure!(!has_succeeded && is_named, "after `{change}`: {text}");
    }
    node.agent.start()?;
    eventually("the rules are back", || agrees(lab))
}
