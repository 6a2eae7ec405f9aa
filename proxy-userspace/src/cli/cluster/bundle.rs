//! `kubectl sluice bundle`: one tar file with what a bug report needs.

mod redact;

use std::{
    fs::{File, OpenOptions},
    io::{BufWriter, Write},
    os::unix::fs::OpenOptionsExt as _,
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use clap::Args;
use futures::StreamExt as _;
use jiff::Timestamp;
use kube::api::ListParams;
use serde::{Deserialize as _, Serialize};
use serde_json::{Value, json};

use super::{
    agents::{Agent, Agents, concurrently},
    objects::{CONTAINER, Event},
    status::{self, State},
};

#[derive(Args)]
pub struct Options {
    /// The file, which must be new [default: sluice-bundle-TIME.tar]
    file: Option<PathBuf>,
    /// Add each node's lists of Services and backends, which are long on a large cluster
    #[arg(long)]
    with_services: bool,
}

/// A file's path in the bundle, and its text or why it has none.
type Item = (String, Result<String>);

struct Archive {
    tar: tar::Builder<BufWriter<File>>,
    /// The folder that it unpacks to.
    name: String,
    time: Timestamp,
    /// A line for each file that could not be had.
    missing: Vec<String>,
}

impl Archive {
    fn add(&mut self, (path, text): Item) -> Result<()> {
        let text = match text {
            Ok(text) => redact::credentials(&text),
            Err(error) => {
                self.missing.push(format!("{path}: {error:#}\n"));
                return Ok(());
            }
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len().try_into()?);
        header.set_mode(0o600);
        header.set_mtime(self.time.as_second().unsigned_abs());
        let path = format!("{}/{path}", self.name);
        Ok(self.tar.append_data(&mut header, path, text.as_bytes())?)
    }
}

/// Returns whether the bundle is complete.
pub async fn write(agents: &Agents, options: &Options, out: &mut dyn Write) -> Result<bool> {
    let time = Timestamp::now();
    let name = format!("sluice-bundle-{}", time.strftime("%Y%m%dT%H%M%SZ"));
    let path = (options.file.clone()).unwrap_or_else(|| format!("{name}.tar").into());
    let writing = || format!("writing {}", path.display());
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path);
    let tar = tar::Builder::new(BufWriter::new(file.with_context(writing)?));
    let archive = Archive {
        tar,
        name,
        time,
        missing: Vec::new(),
    };
    let missing = fill(archive, agents, options).await.with_context(writing)?;
    writeln!(out, "Wrote {}.", path.display())?;
    if missing > 0 {
        writeln!(
            out,
            "{missing} of its files could not be had, and its missing.txt says why."
        )?;
    }
    Ok(missing == 0)
}

/// Returns the number of files that are missing.
async fn fill(mut archive: Archive, agents: &Agents, options: &Options) -> Result<usize> {
    for item in of_cluster(agents).await {
        archive.add(item)?;
    }
    let mut nodes = concurrently(
        agents
            .all
            .iter()
            .map(|agent| of_node(agents, agent, options)),
    );
    while let Some(items) = nodes.next().await {
        items.into_iter().try_for_each(|item| archive.add(item))?;
    }
    archive.missing.sort();
    archive.add(("missing.txt".to_owned(), Ok(archive.missing.concat())))?;
    archive.tar.into_inner()?.flush()?;
    Ok(archive.missing.len())
}

fn json_item(stem: &str, value: Result<impl Serialize>) -> Item {
    let text = value.and_then(|value| Ok(serde_json::to_string_pretty(&value)? + "\n"));
    (format!("{stem}.json"), text)
}

async fn of_cluster(agents: &Agents) -> Vec<Item> {
    let (api, filter) = (
        &agents.api,
        ListParams::default().fields("reportingComponent=sluice"),
    );
    let events = api.list::<Event>("/api/v1/events", filter).await;
    let about = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "agentNamespace": api.namespace,
        "nodesWithoutAgent": agents.nodes_without,
    });
    vec![json_item("about", Ok(about)), json_item("events", events)]
}

async fn of_node(agents: &Agents, agent: &Agent, options: &Options) -> Vec<Item> {
    let path = |name: &str| format!("nodes/{}/{name}", agent.name());
    let pods: Vec<_> = [&agent.pod].into_iter().chain(&agent.other_pods).collect();
    let mut items = vec![
        json_item(&path("node"), Ok(&agent.node)),
        json_item(&path("pods"), Ok(&pods)),
    ];

    let state = agents.ask::<Value>(agent, &["status"]).await;
    // A node that is silent would be waited for again at each command.
    if let Ok(state) = &state {
        let drift = async { status::drift(agents, agent, &State::deserialize(state)?).await };
        items.push(json_item(&path("verify"), drift.await));
        let listings = options.with_services.then_some(["services", "backends"]);
        for command in ["preflight"]
            .into_iter()
            .chain(listings.into_iter().flatten())
        {
            let answer = agents.ask::<Value>(agent, &[command]).await;
            items.push(json_item(&path(command), answer));
        }
    }
    items.push(json_item(&path("status"), state));

    // The logs tell most when the agent does not run.
    for pod in pods {
        let name = &pod.metadata.name;
        let runs = pod.container_names().map(|container| (container, false));
        for (container, previous) in runs.chain(pod.has_restarted().then_some((CONTAINER, true))) {
            let suffix = if previous { ".previous" } else { "" };
            let log = agents.api.log(name, container, previous).await;
            items.push((path(&format!("{name}.{container}{suffix}.log")), log));
        }
    }
    items
}
