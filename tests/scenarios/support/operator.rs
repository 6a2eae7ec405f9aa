//! What an operator does with the agent of the first node: configure it, probe it, scrape it.

use std::{fs, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use lab::{Lab, Machine, Network, Proxy, Shape, UPLINK, eventually, scratch};
use serde_json::Value;
use ureq::http::Response;

pub const HEALTH_PORT: u16 = 10256;
pub const METRICS_PORT: u16 = 10249;

/// The agent's own business is the same on any network and any fast path.
pub fn once(shape: Shape) -> bool {
    shape.network == Network::Routed && shape.proxy == Proxy::SLUICE_OFF
}

pub fn once_and_kube_proxy(shape: Shape) -> bool {
    once(shape) || shape.network == Network::Routed && !shape.is_sluice()
}

/// Restarts the agent with other `fields`. Stop it when done, and the lab starts the usual one.
pub fn restart_with(lab: &Lab, fields: &Value, flags: &[&str]) -> Result<()> {
    let (agent, config) = (&lab.node(0).agent, config_with(lab, fields)?);
    agent.stop()?;
    agent.start_with(&[&[&*config], flags].concat())
}

/// The flag for a copy of the agent's configuration that has other `fields`.
pub fn config_with(lab: &Lab, fields: &Value) -> Result<String> {
    let agent = &lab.node(0).agent;
    let mut config: Value = serde_json::from_slice(&fs::read(agent.config_file())?)?;
    for (name, value) in fields.as_object().context("the fields are no object")? {
        config[name] = value.clone();
    }
    let path = scratch("operator")?.join("config.json");
    fs::write(&path, config.to_string())?;
    Ok(format!("--config={}", path.display()))
}

pub fn on_node(lab: &Lab, port: u16) -> SocketAddr {
    SocketAddr::new(lab.node(0).address(lab.family), port)
}

pub fn get(client: &Machine, at: SocketAddr, path: &str) -> Result<Response<String>> {
    client.enter(|| {
        let request = ureq::get(format!("http://{at}{path}")).config().proxy(None);
        let request = request
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(5)));
        let (head, mut body) = request.build().call()?.into_parts();
        Ok(Response::from_parts(head, body.read_to_string()?))
    })
}

/// Waits until an outside client gets `status`.
pub fn await_status(
    lab: &Lab,
    at: SocketAddr,
    path: &str,
    status: u16,
) -> Result<Response<String>> {
    eventually(&format!("{at}{path} says {status}"), || {
        let reply = get(&lab.outside_client, at, path)?;
        ensure!(reply.status() == status, "{reply:?}");
        Ok(reply)
    })
}

pub fn scrape(lab: &Lab) -> Result<String> {
    let (status, text) = lab.node(0).agent.get(METRICS_PORT, "/metrics")?;
    ensure!(status == 200, "/metrics says {status}: {text}");
    Ok(text)
}

/// The value of a series, spelt as in `/metrics`.
pub fn metric(lab: &Lab, series: &str) -> Result<f64> {
    let text = scrape(lab)?;
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    Ok(value
        .with_context(|| format!("there is no {series}"))?
        .parse()?)
}

/// Waits for the end of the last sync, which [`Lab::settle`] may return in the middle of.
pub fn await_idle(lab: &Lab) -> Result<()> {
    ["service", "endpoint"].iter().try_for_each(|kind| {
        let pending = format!("kubeproxy_sync_proxy_rules_{kind}_changes_pending");
        await_metric(lab, &pending, 0.0)
    })
}

pub fn await_metric(lab: &Lab, series: &str, expected: f64) -> Result<()> {
    eventually(&format!("{series} is {expected}"), || {
        let value = metric(lab, series)?;
        ensure!(value.total_cmp(&expected).is_eq(), "it is {value}");
        Ok(())
    })
}

/// Has the sweeper walk the flow maps now, as it does when the node's addresses change.
pub fn hasten_expiry(lab: &Lab) -> Result<()> {
    for verb in ["add", "delete"] {
        (lab.node(0)).ip(&format!("address {verb} 192.0.2.99/32 dev {UPLINK}"))?;
        lab.settle()?;
    }
    Ok(())
}

pub fn uninstall(lab: &Lab) -> Result<()> {
    lab.node(0).agent.stop()?;
    lab.node(0).sluice("cleanup").map(drop)
}
