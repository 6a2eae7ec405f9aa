//! `sluice flows`: a row for each flow that has not expired.

use std::net::SocketAddr;

use anyhow::Result;
use proxy_common::{
    flow::{Mode, Phase},
    node::FastPath,
    service::ServiceId,
};
use serde::Serialize;

use super::{
    Filter, Names, full_name,
    output::{Row, with_port},
};
use crate::kernel::{self, maps::Maps};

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
    /// The source that Sluice sends to the backend. The CNI may masquerade that in its turn.
    source: SocketAddr,
    state: &'static str,
    path: &'static str,
    idle_seconds: u32,
}

pub fn rows(maps: &Maps, filter: &Filter, with_direct: bool) -> Result<Vec<FlowRow>> {
    let names: Names = maps.service_names.entries()?;
    let (now, settings) = (kernel::now()?, maps.settings()?);
    let mut rows = Vec::new();
    for table in maps.all_flows() {
        table.scan(|key, flow| {
            let (name, outer) = (names.get(&flow.service), flow.outer(key));
            if flow.service == ServiceId::NONE && !with_direct
                || flow.is_expired(key.protocol, now, &settings.timeouts)
                || !filter.admits(name, &[key.from(), key.to(), outer.from(), outer.to()])
            {
                return Ok(());
            }
            let is_shortcut =
                flow.mode.contains(Mode::SHORTCUT) && settings.fast_path != FastPath::OFF;
            rows.push(FlowRow {
                service: name.map(full_name),
                port_name: name.map(|name| name.port_name.as_str().to_owned()),
                protocol: key.protocol.to_string(),
                client: key.from().addr(),
                frontend: key.to().addr(),
                backend: outer.to().addr(),
                source: outer.from().addr(),
                state: match flow.phase(key.protocol) {
                    Phase::Opening => "opening",
                    Phase::Open => "open",
                    Phase::HalfClosed => "half-closed",
                    Phase::Closed => "closed",
                },
                path: if is_shortcut { "shortcut" } else { "netfilter" },
                idle_seconds: flow.idle(now) / 1000,
            });
            Ok(())
        })?;
    }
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
