//! `sluice flows` shows each flow once, on whichever path it is.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Connection, Lab, eventually};
use serde_json::{Value, json};

use crate::support::shell::has;

fn rows_of(lab: &Lab, flags: &str, client: SocketAddr) -> Result<Value> {
    let flows = lab.node(0).sluice_json(&format!("flows {flags}"))?;
    let flows = flows.as_array().into_iter().flatten();
    Ok(flows
        .filter(|flow| flow["client"] == client.to_string())
        .cloned()
        .collect())
}

pub fn has_fast_path(lab: &Lab) -> Result<bool> {
    Ok(lab.node(0).sluice_json("status")?["fastPath"] != "off")
}

pub fn is_on_path(lab: &Lab, connection: &Connection, path: &str) -> Result<()> {
    let rows = rows_of(lab, "--protocol tcp", connection.local_address()?)?;
    has(&rows, &json!([{ "path": path }]))
}

/// Keeps the connection busy until then.
pub fn await_path(lab: &Lab, connection: &mut Connection, path: &str) -> Result<()> {
    eventually(&format!("the connection takes the path {path}"), || {
        (0..100).try_for_each(|_| connection.ask()?.answer().map(drop))?;
        is_on_path(lab, connection, path)
    })
}

pub fn flows_show_direct_ones_on_request_and_idle_times(lab: &Lab) -> Result<()> {
    let (client, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let to_backend = client.connect(backend.endpoint(lab.family))?;
    let direct = to_backend.local_address()?;
    has(&rows_of(lab, "--protocol tcp", direct)?, &json!([]))?;
    let expected = json!([{ "service": null, "frontend": backend.endpoint(lab.family) }]);
    has(&rows_of(lab, "--all --protocol tcp", direct)?, &expected)?;

    let start = std::time::Instant::now();
    let mut connections = [
        client.connect(web.cluster_ip())?,
        client.connect(web.cluster_ip())?,
    ];
    await_path(lab, &mut connections[0], "shortcut")?;
    eventually("conntrack has the other", || {
        is_on_path(lab, &connections[1], "netfilter")
    })?;
    for connection in &connections {
        eventually("the connection shows as idle", || {
            let rows = rows_of(lab, "--protocol tcp", connection.local_address()?)?;
            let idle = rows[0]["idleSeconds"].as_u64().unwrap_or(0);
            ensure!((1..=start.elapsed().as_secs()).contains(&idle), "{rows:#}");
            Ok(())
        })?;
    }
    Ok(())
}
