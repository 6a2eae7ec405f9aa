//! `sluice status`: the state of the agent, the devices, the maps and the counters.

use std::{collections::BTreeMap, io::Write};

use anyhow::Result;
use jiff::SignedDuration;
use proxy_common::{
    LAYOUT_VERSION,
    counter::Counter,
    node::{Attachment, FastPath, FastPathBlockers, Settings},
};
use serde::Serialize;

use super::output::{self, Format, Output, Row, Tone};
use crate::{
    agent,
    bpf::{maps::Maps, pins::Lock, table::Usage},
    fast_path::rules,
    nat,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    agent_running: bool,
    /// These five are the running agent's, or else the last one's.
    version: Option<String>,
    last_sync_age_seconds: Option<u64>,
    watch_failing: bool,
    last_error: Option<String>,
    last_error_age_seconds: Option<u64>,
    /// The name under which the agent finds no Node.
    missing_node: Option<String>,
    layout: u32,
    fast_path: &'static str,
    /// What keeps the whole node's flows from the fast path.
    obstacles: Vec<String>,
    devices: Vec<DeviceRow>,
    maps: Vec<Usage>,
    counters: Vec<CounterRow>,
}

#[derive(Serialize)]
struct DeviceRow {
    name: String,
    hooks: Vec<String>,
    problem: Option<String>,
    /// What the fast path must not skip there.
    guard: Option<String>,
}

#[derive(Serialize)]
struct CounterRow {
    name: &'static str,
    outcome: &'static str,
    count: u64,
}

pub fn print(maps: &Maps, output: Output, out: &mut dyn Write) -> Result<()> {
    let mut status = read(maps)?;
    if output.format == Format::Json {
        return output::json(&status, out);
    }
    let agent = if status.agent_running {
        Tone::Good.paint("running")
    } else {
        Tone::Bad.paint("not running; the node serves its last known backends")
    };
    writeln!(out, "Agent:      {agent}")?;
    if let Some(version) = &status.version {
        writeln!(out, "Version:    {}", output::printable(version))?;
        let synced = status.last_sync_age_seconds;
        let synced = synced.map_or_else(|| Tone::Bad.paint("none since the agent started"), ago);
        writeln!(out, "Last sync:  {synced}")?;
    }
    if status.watch_failing {
        let problem = "a watch is failing; the node serves its last known backends";
        writeln!(out, "API server: {}", Tone::Bad.paint(problem))?;
    }
    if let (Some(error), Some(age)) = (&status.last_error, status.last_error_age_seconds) {
        let error = Tone::Doubtful.paint(&output::printable(error));
        writeln!(out, "Last error: {}: {error}", ago(age))?;
    }
    if let Some(name) = &status.missing_node {
        let problem = format!("{name} does not exist; check --hostname-override");
        writeln!(out, "Node:       {}", Tone::Bad.paint(&problem))?;
    }
    writeln!(out, "Fast path:  {}", status.fast_path)?;
    for obstacle in &status.obstacles {
        writeln!(out, "            {}", Tone::Doubtful.paint(obstacle))?;
    }
    writeln!(out, "Pin layout: {}\n", status.layout)?;
    output::table(&status.devices, out)?;
    writeln!(out)?;
    output::table(&status.maps, out)?;
    writeln!(out)?;
    status.counters.retain(|counter| counter.count > 0);
    output::table(&status.counters, out)
}

fn ago(seconds: u64) -> String {
    let age = SignedDuration::from_secs(seconds.cast_signed());
    format!("{age:#} ago")
}

fn read(maps: &Maps) -> Result<Status> {
    let attachments: BTreeMap<u32, Attachment> = maps.attachments.entries()?;
    let if_any = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let devices = attachments.values().map(|attachment| DeviceRow {
        name: attachment.device.as_str().to_owned(),
        hooks: attachment
            .hooks
            .iter_names()
            .map(|(name, _)| name.to_lowercase())
            .collect(),
        problem: if_any(attachment.problem.as_str()),
        guard: if_any(attachment.guard.as_str()),
    });
    let of_table = nat::counters()?;
    let counters = Counter::ALL.iter().map(|&counter| {
        Ok(CounterRow {
            name: counter.name(),
            outcome: output::outcome(counter),
            count: maps.count(counter)? + of_table.get(counter.name()).unwrap_or(&0),
        })
    });
    let settings = maps.settings()?;
    let vitals = agent::Vitals::read();
    let (last_error, error_age) = vitals.error.unzip();
    Ok(Status {
        agent_running: Lock::is_held()?,
        version: vitals.version,
        last_sync_age_seconds: vitals.since_sync.map(|age| age.as_secs()),
        watch_failing: vitals.is_watch_failing,
        last_error,
        last_error_age_seconds: error_age.map(|age| age.as_secs()),
        missing_node: agent::missing_node(),
        layout: LAYOUT_VERSION,
        fast_path: settings.fast_path.name(),
        obstacles: obstacles(&settings),
        devices: devices.collect(),
        maps: maps.usage()?,
        counters: counters.collect::<Result<_>>()?,
    })
}

fn obstacles(settings: &Settings) -> Vec<String> {
    let mut obstacles = Vec::new();
    if settings.fast_path != FastPath::OFF && settings.obstacles.contains(FastPathBlockers::IPSEC) {
        obstacles.push("no flow takes the fast path, since the node has IPsec policies".to_owned());
    }
    let rule = rules::recorded_obstacle().filter(|_| settings.fast_path == FastPath::POLICY);
    obstacles.extend(rule.map(|rule| format!("new flows take the kernel path: {rule}")));
    obstacles
}

impl Row for DeviceRow {
    const HEADINGS: &[&str] = &["DEVICE", "HOOKS", "PROBLEM", "GUARD"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.hooks.join(","),
            self.problem.clone().unwrap_or_default(),
            self.guard.clone().unwrap_or_default(),
        ]
    }
}

impl Row for Usage {
    const HEADINGS: &[&str] = &["MAP", "ENTRIES", "CAPACITY"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.to_owned(),
            self.entries.to_string(),
            self.capacity.to_string(),
        ]
    }
}

impl Row for CounterRow {
    const HEADINGS: &[&str] = &["COUNTER", "OUTCOME", "COUNT"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.to_owned(),
            self.outcome.to_owned(),
            self.count.to_string(),
        ]
    }
}
