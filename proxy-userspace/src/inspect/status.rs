//! `sluice status`.

use std::{collections::BTreeMap, io::Write};

use anyhow::Result;
use proxy_common::{
    LAYOUT_VERSION,
    counter::{Counter, Outcome},
    node::{Attachment, FastPath},
};
use serde::Serialize;

use super::output::{self, Format, Output, Row};
use crate::kernel::{maps::Maps, pins::Lock, table::Usage};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    agent_running: bool,
    layout: u32,
    fast_path: &'static str,
    devices: Vec<DeviceRow>,
    maps: Vec<Usage>,
    counters: Vec<CounterRow>,
}

#[derive(Serialize)]
struct DeviceRow {
    name: String,
    hooks: Vec<String>,
    problem: Option<String>,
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
        "running"
    } else {
        "not running; the programs serve what the maps hold"
    };
    writeln!(out, "Agent:      {agent}")?;
    writeln!(out, "Fast path:  {}", status.fast_path)?;
    writeln!(out, "Pin layout: {}\n", status.layout)?;
    output::table(&status.devices, out)?;
    writeln!(out)?;
    output::table(&status.maps, out)?;
    writeln!(out)?;
    status.counters.retain(|counter| counter.count > 0);
    output::table(&status.counters, out)
}

fn read(maps: &Maps) -> Result<Status> {
    let attachments: BTreeMap<u32, Attachment> = maps.attachments.entries()?;
    let devices = attachments.values().map(|attachment| DeviceRow {
        name: attachment.device.as_str().to_owned(),
        hooks: attachment
            .hooks
            .iter_names()
            .map(|(name, _)| name.to_lowercase())
            .collect(),
        problem: Some(attachment.problem.as_str().to_owned()).filter(|problem| !problem.is_empty()),
    });
    let counters = Counter::ALL.iter().map(|&counter| {
        Ok(CounterRow {
            name: counter.name(),
            outcome: match counter.outcome() {
                Outcome::Dropped => "dropped",
                Outcome::Refused => "refused",
                Outcome::Served => "served",
            },
            count: maps.count(counter)?,
        })
    });
    Ok(Status {
        agent_running: Lock::is_held()?,
        layout: LAYOUT_VERSION,
        fast_path: if maps.settings()?.fast_path == FastPath::ALL {
            "all"
        } else {
            "off"
        },
        devices: devices.collect(),
        maps: maps.usage()?,
        counters: counters.collect::<Result<_>>()?,
    })
}

impl Row for DeviceRow {
    const HEADINGS: &[&str] = &["DEVICE", "HOOKS", "PROBLEM"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.hooks.join(","),
            self.problem.clone().unwrap_or_default(),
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
