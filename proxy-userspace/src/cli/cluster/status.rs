//! `kubectl sluice status`: a row for each node.

use std::io::Write;

use anyhow::{Result, ensure};
use futures::StreamExt as _;
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};

use super::{
    abridged,
    agents::{Agent, Agents, concurrently},
};
use crate::cli::inspect::output::{self, Format, Output, Row, Tone};

/// The table leaves older errors out.
const RECENT_SECONDS: u32 = 600;
/// In one cell, and in the line of the nodes that have no agent.
const MOST_IN_CELL: usize = 2;
const MOST_NAMES: usize = 10;

/// What `sluice status` says. A node may run another version, so any field may be missing.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct State {
    agent_running: bool,
    version: Option<String>,
    last_sync_age_seconds: Option<u32>,
    watch_failing: bool,
    last_error: Option<String>,
    last_error_age_seconds: Option<u32>,
    fast_path: Option<String>,
    #[serde(skip_serializing)]
    missing_node: Option<String>,
    #[serde(skip_serializing)]
    obstacles: Vec<String>,
    #[serde(skip_serializing)]
    devices: Vec<Device>,
}

#[derive(Deserialize)]
struct Device {
    name: String,
    problem: Option<String>,
    guard: Option<String>,
}

/// A row of `sluice verify`.
#[derive(Deserialize, Serialize)]
pub struct Difference {
    pub service: Option<String>,
    entry: String,
    expected: Option<String>,
    found: Option<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeRow {
    node: String,
    pod: String,
    answered: bool,
    #[serde(flatten)]
    state: Option<State>,
    /// The number of differences, if the node was asked and could tell.
    drift: Option<usize>,
    /// What keeps flows from the fast path. It costs only speed, so it is no problem.
    blocked_by: Vec<String>,
    problems: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    nodes: &'a [NodeRow],
    nodes_without_agent: &'a [String],
}

pub async fn print(
    agents: &Agents,
    verifies: bool,
    output: Output,
    out: &mut dyn Write,
) -> Result<bool> {
    let visits = agents
        .all
        .iter()
        .map(|agent| visit(agents, agent, verifies));
    let mut rows: Vec<_> = concurrently(visits).collect().await;
    rows.sort_by(|a, b| a.node.cmp(&b.node));
    match output.format {
        Format::Json => output::json(
            &Report {
                nodes: &rows,
                nodes_without_agent: &agents.nodes_without,
            },
            out,
        )?,
        Format::Table => {
            output::table(&rows, out)?;
            summarise(&rows, &agents.nodes_without, out)?;
        }
    }
    Ok(rows.iter().all(NodeRow::is_well))
}

fn summarise(rows: &[NodeRow], nodes_without: &[String], out: &mut dyn Write) -> Result<()> {
    let well = rows.iter().filter(|row| row.is_well()).count();
    writeln!(out, "\nWell:      {well} of {}", rows.len())?;
    for (heading, answered) in [("Not well: ", true), ("No answer:", false)] {
        let listed = rows
            .iter()
            .filter(|row| !row.is_well() && row.answered == answered);
        let names: Vec<_> = listed.map(|row| &*row.node).collect();
        if !names.is_empty() {
            writeln!(out, "{heading} {}", Tone::Bad.paint(&names.join(", ")))?;
        }
    }
    if !nodes_without.is_empty() {
        writeln!(
            out,
            "No agent:  {}",
            abridged(nodes_without, MOST_NAMES, ", ")
        )?;
    }
    Ok(())
}

async fn visit(agents: &Agents, agent: &Agent, verifies: bool) -> NodeRow {
    let mut row = NodeRow {
        node: agent.name().to_owned(),
        pod: agent.pod.metadata.name.clone(),
        ..NodeRow::default()
    };
    match agents.ask::<State>(agent, &["status"]).await {
        Err(error) => row.problems.push(format!("{error:#}")),
        Ok(state) => {
            (row.answered, row.blocked_by, row.problems) =
                (true, state.blocked_by(), state.problems());
            if verifies && state.can_verify() {
                match drift(agents, agent, &state).await {
                    Ok(differences) => row.drift = Some(differences.len()),
                    Err(error) => row.problems.push(format!("verify: {error:#}")),
                }
            }
            row.state = Some(state);
        }
    }
    row
}

pub async fn drift(agents: &Agents, agent: &Agent, state: &State) -> Result<Vec<Difference>> {
    ensure!(
        state.can_verify(),
        "this agent is too old to verify without its flags"
    );
    agents.ask(agent, &["verify"]).await
}

impl State {
    /// An agent that records no version records no flags either, and would report false drift.
    fn can_verify(&self) -> bool {
        self.version.is_some()
    }

    fn blocked_by(&self) -> Vec<String> {
        let of_devices = self.devices.iter().flat_map(|device| {
            let reasons = device.problem.iter().chain(&device.guard);
            reasons.map(|reason| format!("{}: {reason}", device.name))
        });
        self.obstacles.iter().cloned().chain(of_devices).collect()
    }

    fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if !self.agent_running {
            problems.push("the agent is not running".to_owned());
        } else if self.version.is_some() && self.last_sync_age_seconds.is_none() {
            problems.push("the agent has not synced yet".to_owned());
        } else if self.watch_failing {
            problems.push("the agent cannot watch the API server".to_owned());
        }
        let missing = self.missing_node.as_ref();
        problems.extend(missing.map(|name| format!("the agent finds no Node {name}")));
        problems
    }

    fn recent_error(&self) -> Option<String> {
        let age = self
            .last_error_age_seconds
            .filter(|&age| age < RECENT_SECONDS)?;
        Some(format!("{}: {}", ago(age), self.last_error.as_ref()?))
    }
}

impl NodeRow {
    fn is_well(&self) -> bool {
        self.problems.is_empty() && self.drift.unwrap_or(0) == 0
    }
}

fn ago(seconds: u32) -> String {
    format!("{:#} ago", SignedDuration::from_secs(seconds.into()))
}

impl Row for NodeRow {
    const HEADINGS: &[&str] = &[
        "NODE",
        "VERSION",
        "LAST SYNC",
        "DRIFT",
        "FAST PATH",
        "BLOCKED BY",
        "PROBLEM",
    ];

    fn cells(&self) -> Vec<String> {
        let unknown = State::default();
        let state = self.state.as_ref().unwrap_or(&unknown);
        let problems: Vec<_> = self
            .problems
            .iter()
            .cloned()
            .chain(state.recent_error())
            .collect();
        vec![
            self.node.clone(),
            state.version.clone().unwrap_or_default(),
            state.last_sync_age_seconds.map(ago).unwrap_or_default(),
            self.drift
                .map(|count| count.to_string())
                .unwrap_or_default(),
            state.fast_path.clone().unwrap_or_default(),
            abridged(&self.blocked_by, MOST_IN_CELL, "; "),
            problems.join("; "),
        ]
    }
}
