//! `sluice flows`: a row for each flow that has not expired.

use std::{collections::HashMap, net::SocketAddr};

use anyhow::Result;
use proxy_common::{
    fast::{FastEntry, Standing},
    flow::{Phase, Role},
    net::Tuple,
};
use serde::Serialize;

use super::{
    Filter, Names, full_name,
    output::Row,
    tracked::{self, Keeper},
};
use crate::{bpf, bpf::maps::Maps, linux::conntrack::Lifetimes, model::with_port};

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
pub struct FlowRow {
    /// Null for a flow that goes straight to a backend, and for one whose Service is deleted.
    service: Option<String>,
    port_name: Option<String>,
    protocol: String,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: SocketAddr,
    /// The source that the backend is sent, after any SNAT on this node.
    source: SocketAddr,
    state: &'static str,
    path: &'static str,
    idle_seconds: u32,
}

pub fn rows(maps: &Maps, filter: &Filter, with_others: bool) -> Result<Vec<FlowRow>> {
    let names: Names = maps.service_names.entries()?;
    let fast: HashMap<Tuple, FastEntry> = maps.fast.entries()?;
    let (now, settings, lifetimes) = (bpf::now()?, maps.settings()?, Lifetimes::of_node());
    let is_promoted = |it: &FastEntry| {
        settings.has_fast_path() && it.standing == Standing::PROMOTED && it.hop.is_ready != 0
    };
    let mut rows = Vec::new();
    tracked::each(maps, with_others, |flow| {
        let (original, delivered) = (flow.original, flow.delivered);
        let name = names.get(&flow.service);
        if !filter.admits(
            name,
            &[
                original.from(),
                original.to(),
                delivered.from(),
                delivered.to(),
            ],
        ) {
            return Ok(());
        }
        let (path, idle_seconds) = match flow.keeper {
            Keeper::Programs(record) if record.role == Role::RELAYED => {
                ("relayed", record.idle(now) / 1000)
            }
            Keeper::Programs(record) => ("shortcut", record.idle(now) / 1000),
            Keeper::Conntrack(entry, role) => {
                let entries = [entry.original, entry.reply].map(|key| fast.get(&key));
                let path = match entries.map(|it| it.is_some_and(is_promoted)) {
                    _ if role == Some(Role::DECAPSULATED) => "unwrapped",
                    [true, true] => "shortcut",
                    [true, false] => "shortcut-requests",
                    [false, true] => "shortcut-replies",
                    [false, false] => "netfilter",
                };
                // Conntrack misses the fast path's packets, and the agent sets such flows' timeouts.
                let seen = entries
                    .into_iter()
                    .flatten()
                    .map(|it| now.since(it.seen_at) / 1000);
                let tracked = (path != "shortcut").then(|| lifetimes.idle(entry));
                (path, seen.chain(tracked).min().unwrap_or(0))
            }
        };
        rows.push(FlowRow {
            service: name.map(full_name),
            port_name: name.map(|name| name.port_name.as_str().to_owned()),
            protocol: original.protocol.to_string(),
            client: original.from().addr(),
            frontend: original.to().addr(),
            backend: delivered.to().addr(),
            source: delivered.from().addr(),
            state: match flow.phase {
                Phase::Opening => "opening",
                Phase::Open => "open",
                Phase::HalfClosed => "half-closed",
                Phase::Closed => "closed",
            },
            path,
            idle_seconds,
        });
        Ok(())
    })?;
    rows.sort();
    Ok(rows)
}

impl Row for FlowRow {
    const HEADINGS: &[&str] = &[
        "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "SOURCE", "STATE", "PATH", "IDLE",
    ];

    fn cells(&self) -> Vec<String> {
        let (service, port) = (self.service.as_deref(), self.port_name.as_deref());
        vec![
            with_port(service.unwrap_or_default(), port.unwrap_or_default()),
            self.protocol.clone(),
            self.client.to_string(),
            self.frontend.to_string(),
            self.backend.to_string(),
            if self.source == self.client {
                String::new()
            } else {
                self.source.to_string()
            },
            self.state.to_owned(),
            self.path.to_owned(),
            format!("{}s", self.idle_seconds),
        ]
    }
}
