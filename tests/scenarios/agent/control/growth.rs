//! The maps of endpoints start small, and grow under traffic.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Scenario, Service, eventually, within};
use serde_json::{Value, json};

use crate::support::{contents::MAPS, operator::metric, traffic::meanwhile};

const PORTS: u16 = 17;
const ENDPOINTS: u32 = 1000;
const GROWN: [&str; 4] = ["backends", "endpoints", "targets", "loads"];

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(full_maps_grow_under_traffic)
            .on_manifests()
            .spoils_cluster(),
    ]
}

fn shown(lab: &Lab, map: &str, field: &str) -> Result<u64> {
    let shown = (lab.node(0)).run(&format!("bpftool -j map show pinned {MAPS}/{map}"))?;
    (shown.parse::<Value>()?[field].as_u64()).with_context(|| format!("no {field} in {shown}"))
}

/// It has just more endpoints than the maps have room for at first.
fn apply_large(lab: &Lab) -> Result<()> {
    let large = (lab.service("large")).annotated("sluice/algorithm", "least-connections");
    let ports: Value = (1..=PORTS)
        .map(|n| json!({ "name": format!("p{n}"), "port": n }))
        .collect();
    let endpoint = |e| json!({ "addresses": [Ipv4Addr::from_bits(0x6440_0000 + e)] });
    let mut slice = large.slice(lab.family);
    slice["ports"] = ports.clone();
    slice["endpoints"] = (1..=ENDPOINTS).map(endpoint).collect();
    lab.apply_object(&slice)?;
    lab.apply_object(&large.with("ports", ports).object())
}

fn full_maps_grow_under_traffic(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let counted = |name| {
        let service = lab.service(name).backends(&[&backend]);
        service.annotated("sluice/algorithm", "least-connections")
    };
    // `explain` runs the programs' own lookups.
    let programs_find = |service: &Service| {
        eventually("the programs find the backend", || {
            let told = node.sluice_json(&format!("explain {}", service.cluster_ip()))?;
            let backend = backend.address(lab.family).to_string();
            ensure!(told.to_string().contains(&backend), "{told:#}");
            Ok(())
        })
    };
    let older = lab.publish(counted("older"))?;
    let mut bytes = 0;
    for map in node.run(&format!("ls {MAPS}"))?.lines() {
        bytes += shown(lab, map, "bytes_memlock")?;
    }
    ensure!(
        bytes < 24 << 20,
        "the maps of a small cluster take {bytes} bytes"
    );

    let younger = counted("younger");
    meanwhile(
        || client.reaches(older.cluster_ip(), &backend),
        || {
            apply_large(lab)?;
            within(Duration::from_mins(3), "the large Service is in", || {
                let entries = metric(lab, "sluice_sync_entries")?;
                ensure!(entries > f64::from(4 * u32::from(PORTS) * ENDPOINTS));
                Ok(())
            })?;
            lab.apply(&younger)?;
            programs_find(&younger)
        },
    )?;
    programs_find(&older)?;
    for map in GROWN {
        ensure!(shown(lab, map, "max_entries")? > 1 << 14, "{map} is small");
        shown(lab, map, "btf_id")?;
    }
    let log = node.agent.log();
    ensure!(
        !log.contains("is full") && !log.contains("growing map"),
        "{log}"
    );
    Ok(())
}
