//! What `shadow` has found, by Service, and the fast path that the node would get.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use proxy_common::node::FastPath;
use serde::{Serialize, Serializer};

use super::{
    judge::{Difference, Flow, Verdict},
    plan::Finding,
};
use crate::{
    cli::{
        inspect::output::{self, Format, Output, Row, Tone, printable},
        preflight,
    },
    config::Config,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    node: String,
    pub seconds: u64,
    pub flows: u64,
    pub differing: u64,
    /// Flows whose source either kube-proxy or the CNI has changed.
    source_unchecked: u64,
    /// How many flows each Service port has had.
    services: BTreeMap<String, u64>,
    #[serde(serialize_with = "values")]
    differences: BTreeMap<(Option<String>, Difference), DifferenceRow>,
    pub warnings: BTreeSet<String>,
    fast_path: &'static str,
    /// Why it is not the level that was asked for, or not for every device.
    obstacles: Vec<String>,
}

/// The addresses are those of the first such flow.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct DifferenceRow {
    service: Option<String>,
    kind: &'static str,
    detail: &'static str,
    flows: u64,
    protocol: String,
    client: IpAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    source: IpAddr,
}

fn values<K, V: Serialize, S: Serializer>(map: &BTreeMap<K, V>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(map.values())
}

impl Report {
    pub fn new(config: &Config) -> Result<Self> {
        let (level, obstacles) = fast_path(config.fast_path)?;
        Ok(Self {
            node: config.rules.node_name.clone(),
            fast_path: level.name(),
            obstacles,
            ..Self::default()
        })
    }

    pub fn add(&mut self, flow: &Flow, Finding { service, verdict }: Finding, count: u64) {
        match verdict {
            Verdict::Unrelated => return,
            Verdict::Same => {}
            Verdict::SameButForSource => self.source_unchecked += count,
            Verdict::Differs(difference) => {
                let (kind, detail) = difference.describe();
                let row = DifferenceRow {
                    service: service.clone(),
                    kind,
                    detail,
                    flows: 0,
                    protocol: flow.destination.protocol.to_string(),
                    client: flow.client,
                    frontend: flow.destination.addr(),
                    backend: flow.backend.addr(),
                    source: flow.source,
                };
                let key = (service.clone(), difference);
                self.differences.entry(key).or_insert(row).flows += count;
                self.differing += count;
            }
        }
        self.flows += count;
        if let Some(service) = service {
            *self.services.entry(service).or_default() += count;
        }
    }

    pub fn print(&self, output: Output, out: &mut dyn Write) -> Result<()> {
        if output.format == Format::Json {
            return output::json(self, out);
        }
        if self.differing > 0 {
            output::table(&self.differences.values().cloned().collect::<Vec<_>>(), out)?;
            writeln!(out)?;
        }
        for warning in &self.warnings {
            writeln!(out, "Warning:    {}", printable(warning))?;
        }
        writeln!(out, "Fast path:  {}", self.fast_path)?;
        for obstacle in &self.obstacles {
            writeln!(out, "            {}", printable(obstacle))?;
        }
        let (flows, ports, seconds) = (self.flows, self.services.len(), self.seconds);
        writeln!(
            out,
            "Flows:      {flows} to {ports} Service ports in {seconds} s"
        )?;
        if self.source_unchecked > 0 {
            let count = self.source_unchecked;
            writeln!(
                out,
                "            {count} with a source that the CNI may have changed"
            )?;
        }
        let verdict = match self.differing {
            0 if flows == 0 => Tone::Doubtful.paint("none, for lack of flows"),
            0 => Tone::Good.paint("Sluice would serve them as kube-proxy does"),
            count => Tone::Bad.paint(&format!("{count} of them would differ")),
        };
        Ok(writeln!(out, "Verdict:    {verdict}")?)
    }
}

/// The level that the node would get, and what stands in the way of more.
fn fast_path(wanted: FastPath) -> Result<(FastPath, Vec<String>)> {
    if wanted == FastPath::OFF {
        return Ok((wanted, vec!["--fast-path is off".to_owned()]));
    }
    let (level, reason) = preflight::fast_path::level(wanted)?;
    let mut obstacles = Vec::from_iter(reason);
    if level != FastPath::OFF {
        obstacles.extend(preflight::obstacles_on_devices()?);
    }
    Ok((level, obstacles))
}

impl Row for DifferenceRow {
    const HEADINGS: &[&str] = &["SERVICE", "FLOWS", "SLUICE", "EXAMPLE UNDER KUBE-PROXY"];

    fn cells(&self) -> Vec<String> {
        let Self {
            protocol,
            client,
            frontend,
            backend,
            source,
            ..
        } = self;
        vec![
            self.service.clone().unwrap_or_default(),
            self.flows.to_string(),
            self.detail.to_owned(),
            format!("{protocol} {client} -> {frontend} became {source} -> {backend}"),
        ]
    }
}
