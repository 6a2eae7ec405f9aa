//! `sluice backends`: a row for each endpoint of each Service port.

use std::{
    fmt, mem,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::{
    net::L4Addr,
    service::{BackendKey, EndpointState as State, EndpointStatus},
};
use serde::Serialize;

use super::{Filter, Names, full_name, output::Row, tracked};
use crate::{bpf::maps::Maps, model::with_port, nat::failover};

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "camelCase")]
pub struct BackendRow {
    service: String,
    port_name: String,
    address: IpAddr,
    port: u16,
    protocol: String,
    local: bool,
    conditions: Vec<&'static str>,
    /// The traffic policies under which it gets new flows.
    eligible_for: Vec<&'static str>,
    /// Those that this node has sent to it, and that have neither closed nor expired.
    flows: u64,
    weight: u16,
    /// Null unless failover keeps new flows from it.
    passed_over: Option<PassedOver>,
}

#[derive(Clone, Copy, Serialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct PassedOver {
    pub since: Timestamp,
    pub cause: &'static str,
}

impl PassedOver {
    pub fn of(member: EndpointStatus) -> Option<Self> {
        member.is_passed_over().then(|| Self {
            since: Timestamp::from_second(member.since.into()).unwrap_or_default(),
            cause: member.passed_over.cause(),
        })
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} since {}", self.cause, self.since)
    }
}

/// The maps keep a dead agent's verdicts, but the table no longer follows them.
pub fn in_effect(mut member: EndpointStatus) -> EndpointStatus {
    if member.is_passed_over() && failover::is_leased().is_ok_and(|it| !it) {
        member.state |= mem::take(&mut member.passed_over).sets();
    }
    member
}

pub fn rows(maps: &Maps, filter: &Filter) -> Result<Vec<BackendRow>> {
    let endpoints: Vec<(BackendKey, EndpointStatus)> = maps.endpoints.entries()?;
    let names: Names = maps.service_names.entries()?;
    let live = tracked::live_by_backend(maps)?;
    let row = |(member, state): (BackendKey, EndpointStatus)| {
        let (name, state) = (names.get(&member.service)?, in_effect(state));
        let socket = L4Addr::new(member.address, member.port, name.protocol);
        let words = |words: &[(State, &'static str)]| {
            words
                .iter()
                .filter(|(flag, _)| state.contains(*flag))
                .map(|(_, word)| *word)
                .collect()
        };
        filter.admits(Some(name), &[socket]).then(|| BackendRow {
            service: full_name(name),
            port_name: name.port_name.as_str().to_owned(),
            address: member.address.ip(),
            port: member.port,
            protocol: name.protocol.to_string(),
            local: state.contains(State::ON_THIS_NODE),
            conditions: words(&[
                (State::READY, "ready"),
                (State::SERVING, "serving"),
                (State::TERMINATING, "terminating"),
            ]),
            eligible_for: words(&[
                (State::IN_CLUSTER_SET, "Cluster"),
                (State::IN_LOCAL_SET, "Local"),
            ]),
            flows: live.get(&member).copied().unwrap_or(0),
            weight: state.weight,
            passed_over: PassedOver::of(state),
        })
    };
    let mut rows: Vec<_> = endpoints.into_iter().filter_map(row).collect();
    rows.sort();
    Ok(rows)
}

impl Row for BackendRow {
    const HEADINGS: &[&str] = &[
        "SERVICE",
        "BACKEND",
        "PROTOCOL",
        "LOCAL",
        "CONDITIONS",
        "ELIGIBLE",
        "FLOWS",
        "WEIGHT",
        "PASSED-OVER",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            with_port(&self.service, &self.port_name),
            SocketAddr::new(self.address, self.port).to_string(),
            self.protocol.clone(),
            if self.local { "yes" } else { "no" }.to_owned(),
            self.conditions.join(","),
            self.eligible_for.join(","),
            self.flows.to_string(),
            self.weight.to_string(),
            self.passed_over
                .map(|it| it.to_string())
                .unwrap_or_default(),
        ]
    }
}
