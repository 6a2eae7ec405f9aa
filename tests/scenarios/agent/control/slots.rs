//! A long list of backends is not sorted, and the programs and the table must still agree on it.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Protocol, Scenario, eventually};
use serde_json::json;

use crate::support::conntrack::entries;

pub fn scenarios() -> Vec<Scenario> {
    vec![Scenario::new(hints_lead_to_the_programs_pick_in_long_lists).on_manifests()]
}

/// Under Maglev, `explain` knows the programs' pick, and conntrack has the table's.
fn hints_lead_to_the_programs_pick_in_long_lists(lab: &Lab) -> Result<()> {
    let (node, client) = (lab.node(0), lab.add_pod("client", 0)?);
    let web = lab.service("web").annotated("sluice/algorithm", "maglev");
    lab.apply_object(&web.object())?;
    let (to, mut source_ports) = (web.cluster_ip(), 20_000..);
    // A chain has rules for the hints of the first list, and a map for the others'.
    for hosts in [1..30, 1..100, 2..100] {
        let endpoint = |n| json!({ "addresses": [Ipv4Addr::new(100, 64, 0, n)] });
        let mut slice = web.slice(lab.family);
        slice["endpoints"] = hosts.map(endpoint).collect();
        lab.apply_object(&slice)?;
        lab.settle()?;
        for port in source_ports.by_ref().take(5) {
            let from = SocketAddr::new(client.address(lab.family), port);
            let question = format!("explain {to} --protocol udp --from {from}");
            let told = eventually("it is explained", || node.sluice_json(&question))?;
            let pick = told[0]["served"]["backend"]
                .as_str()
                .context("no backend")?;
            let words = [
                format!("src={} ", pick.parse::<SocketAddr>()?.ip()),
                format!("sport={port} "),
            ];
            client.udp_from(lab.family, port)?.send(to)?;
            eventually(&format!("the flow leads to {pick}"), || {
                let all = entries(lab, Protocol::Udp, to)?;
                let is_it = |entry: &String| words.iter().all(|it| entry.contains(it));
                ensure!(all.iter().any(is_it), "{all:#?}");
                Ok(())
            })?;
        }
    }
    Ok(())
}
