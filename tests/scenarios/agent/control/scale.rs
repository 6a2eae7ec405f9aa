//! Large clusters and bursts of changes: work and memory follow what there is and what changes.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Result, ensure};
use lab::{Family, Lab, Scenario, eventually, within};
use serde_json::{Value, json};

use crate::support::{
    operator::{await_idle, await_metric, metric},
    traffic::meanwhile,
};

const PATIENCE: Duration = Duration::from_mins(3);
const SYNCS: &str = r#"kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family="IPv4"}"#;
const ENTRIES: &str = "sluice_sync_entries";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(burst_of_slices_holds_up_no_other_change).widened(),
        Scenario::new(ten_thousand_services_fit_and_a_change_writes_only_itself)
            .long()
            .spoils_cluster(),
        Scenario::new(five_thousand_nodes_take_little_memory)
            .long()
            .spoils_cluster(),
    ]
}

fn memory(lab: &Lab) -> Result<f64> {
    Ok(metric(lab, "process_resident_memory_bytes")? / f64::from(1 << 20))
}

fn await_at_least(lab: &Lab, series: &str, least: f64) -> Result<()> {
    within(PATIENCE, &format!("{series} is {least}"), || {
        let value = metric(lab, series)?;
        ensure!(value >= least, "it is {value}");
        Ok(())
    })
}

fn burst_of_slices_holds_up_no_other_change(lab: &Lab) -> Result<()> {
    let (client, old, new) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("old", 1)?,
        lab.add_pod("new", 1)?,
    );
    let small = lab.publish(lab.service("small").backends(&[&old]))?;
    let large = lab.publish(lab.service("large"))?;
    let slice = |n: u32| {
        let mut slice = large.slice(lab.family);
        let endpoint = |e| {
            let v4 = Ipv4Addr::from_bits(0x6440_0000 + n * 256 + e);
            json!({ "addresses": [lab.family.pick(v4.to_string(), format!("fd00:64::1{n}:{e}"))] })
        };
        slice["metadata"]["name"] = format!("large-{n}").into();
        slice["ports"] = json!([slice["ports"][0]]);
        slice["endpoints"] = (1..=100).map(endpoint).collect();
        slice
    };
    await_idle(lab)?;
    let (slices, entries): (Vec<_>, _) = ((0..100).map(slice).collect(), metric(lab, ENTRIES)?);
    slices
        .iter()
        .try_for_each(|slice| lab.apply_object(slice))?;
    await_at_least(lab, ENTRIES, entries + 30_000.0)?;
    let full = memory(lab)?;

    // The burst goes on until the change has landed.
    let mut endless = slices.iter().cycle();
    let burst = || {
        endless.by_ref().take(1).try_for_each(|slice| {
            lab.delete_object(slice)?;
            lab.apply_object(slice)
        })
    };
    meanwhile(burst, || {
        lab.apply(&small.clone().backends(&[&new]))?;
        eventually("it has landed", || client.reaches(small.cluster_ip(), &new))
    })?;
    slices.iter().try_for_each(|it| lab.delete_object(it))?;
    await_metric(lab, ENTRIES, entries)?;
    // A copy of the Service for each event would take 25 MiB.
    let growth = memory(lab)? - full;
    ensure!(growth < 5.0, "the agent has grown by {growth} MiB");
    Ok(())
}

fn ten_thousand_services_fit_and_a_change_writes_only_itself(lab: &Lab) -> Result<()> {
    let (client, old, new) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("old", 0)?,
        lab.add_pod("new", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&old]))?;
    lab.node(1).agent.stop()?;
    // A name, a port, a frontend and an address, and three entries for each endpoint.
    let entries = metric(lab, ENTRIES)? + 10_000.0 * (4.0 + 25.0 * 3.0);
    lab.node(0).agent.stop()?;
    let _filler = lab.api_server()?.fill(Family::V4, 10_000, 25)?;
    lab.node(0).agent.start()?;
    await_at_least(lab, ENTRIES, entries)?;
    ensure!(!lab.node(0).agent.log().contains("not programmed"));

    let (syncs, mut node) = (metric(lab, SYNCS)?, lab.node(0).object());
    for n in 0..50 {
        node["metadata"]["labels"] = json!({ "burst": n.to_string() });
        lab.apply_object(&node)?;
    }
    lab.apply_object(&web.clone().backends(&[&old, &new]).slice(lab.family))?;
    await_metric(lab, ENTRIES, entries + 6.0)?;
    await_metric(lab, "sluice_sync_written_entries", 8.0)?;
    await_metric(lab, SYNCS, syncs + 1.0)?;
    ensure!(
        client
            .spread(lab::Protocol::Tcp, web.cluster_ip(), 40)?
            .len()
            == 2
    );
    lab.node(0).agent.stop().map(drop)
}

fn five_thousand_nodes_take_little_memory(lab: &Lab) -> Result<()> {
    let image =
        |n| json!({ "names": [format!("images.example/app-{n}@sha256:{n:064}")], "sizeBytes": n });
    let images: Value = (1..=50).map(image).collect();
    for n in 1..=5000 {
        let address =
            json!({ "type": "InternalIP", "address": Ipv4Addr::from_bits(0xac14_0000 + n) });
        lab.apply_object(&json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": format!("one-of-many-{n}") },
            "status": { "addresses": [address], "images": images },
        }))?;
    }
    let (before, entries) = (memory(lab)?, metric(lab, ENTRIES)?);
    lab.publish(
        lab.service("web")
            .exposed()
            .annotated("sluice/forwarding", "dsr"),
    )?;
    await_at_least(lab, ENTRIES, entries + 5000.0)?;
    let growth = memory(lab)? - before;
    println!("5,000 Nodes take {growth:.1} MiB");
    ensure!(growth < 5.0, "the agent has grown by {growth} MiB");
    Ok(())
}
