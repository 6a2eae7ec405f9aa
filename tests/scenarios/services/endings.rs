//! Backends that are on their way out, and connections that are over.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use lab::{Connection, Frontend, Lab, Machine, Outcome, Protocol, Scenario, Service};

use crate::support::survey::{all_of, all_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(stream_outlasts_its_terminating_backend).sampled(),
        Scenario::new(source_port_is_free_after_a_close).sampled(),
        Scenario::new(source_port_is_free_after_a_reset).sampled(),
    ]
}

fn paths<'a>(lab: &'a Lab, pod: &'a Machine, web: &Service) -> [(&'a Machine, SocketAddr); 3] {
    [
        (pod, web.cluster_ip()),
        (lab.node(0), web.cluster_ip()),
        (&lab.outside_client, web.at(Frontend::LoadBalancer)),
    ]
}

fn stream_outlasts_its_terminating_backend(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let paths = paths(lab, &pod, &web);
    let streams = paths.iter().map(|&(client, to)| client.connect(to));
    let mut streams = streams.collect::<Result<Vec<_>>>()?;
    let mut streams_flow = || {
        let flows = |stream: &mut Connection| stream.ask()?.answered_by(&backend).map(drop);
        streams.iter_mut().try_for_each(flows)
    };

    let web = lab.publish(web.terminating(true))?;
    all_reach(lab, &paths.map(|(client, _)| client), &web, &backend)?;
    streams_flow().context("while the backend serves")?;

    lab.publish(web.terminating(false))?;
    all_of(&paths, |&(client, to)| {
        client.dial(Protocol::Tcp, to)?.is(&Outcome::Refused)
    })?;
    streams_flow().context("once it does not")
}

fn source_port_is_free_after_a_close(lab: &Lab) -> Result<()> {
    source_port_is_free_after(lab, Connection::close)
}

fn source_port_is_free_after_a_reset(lab: &Lab) -> Result<()> {
    source_port_is_free_after(lab, Connection::reset)
}

/// Each connection from the port gets a backend of its own, or the client would never meet both.
fn source_port_is_free_after(lab: &Lab, end: fn(Connection) -> Result<()>) -> Result<()> {
    const CONNECTIONS: usize = 32;

    let (pod, a, b) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("a", 1)?,
        lab.add_pod("b", 1)?,
    );
    let web = lab.publish(lab.service("web").exposed().backends(&[&a, &b]))?;

    all_of(&paths(lab, &pod, &web), |&(client, to)| {
        let mut met = BTreeSet::new();
        for _ in 0..CONNECTIONS {
            let mut connection = client.connect_from(20_003, to)?;
            met.insert(connection.ask()?.answer()?.backend);
            end(connection)?;
        }
        ensure!(met.len() == 2, "{client} met only {met:?}");
        Ok(())
    })
}
