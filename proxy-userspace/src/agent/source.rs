//! Starts whichever source of objects the configuration names.

use std::{mem, time::Duration};

use anyhow::{Context as _, Result};
use prometheus_client::registry::Registry;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{Parts, on_thread, vitals};
use crate::{
    config::Source,
    k8s::{
        events,
        events::Events,
        metrics::{ApiMetrics, Staleness},
        source::{api, api::Servers, manifests},
    },
    model::cluster::{Change, Cluster, Listing, Progress},
    services::plan::node_state::Rules,
};

/// A source that is this far ahead of the reconciler waits for it.
const CHANGES_IN_FLIGHT: usize = 1024;

pub struct Feed {
    pub lists: Lists,
    /// Whether all Nodes are to be watched.
    pub wants_peers: watch::Sender<bool>,
}

/// The first lists, as far as they have come.
pub struct Lists {
    progress: Progress,
    changes: mpsc::Receiver<Change>,
}

impl Lists {
    /// Takes in what has come, without waiting.
    pub fn are_complete(&mut self) -> bool {
        while let Progress::Listing(listing) = &mut self.progress {
            let Ok(change) = self.changes.try_recv() else {
                return false;
            };
            self.progress = mem::take(listing).apply(change);
        }
        true
    }

    /// Returns the cluster, and the changes that follow.
    pub async fn complete(mut self) -> Result<(Cluster, mpsc::Receiver<Change>)> {
        loop {
            self.progress = match self.progress {
                Progress::Complete(cluster) => return Ok((cluster, self.changes)),
                Progress::Listing(listing) => {
                    let change = self.changes.recv().await;
                    listing.apply(change.context("the source of objects has ended")?)
                }
            };
        }
    }
}

pub async fn start(
    source: Source,
    rules: &mut Rules,
    registry: &mut Registry,
    parts: &mut Parts,
) -> Result<(Feed, Events)> {
    let (changes, changes_out) = mpsc::channel(CHANGES_IN_FLIGHT);
    let (events, notices) = Events::new();
    let (wants_peers, wants_peers_out) = watch::channel(false);
    let node = rules.node_name.clone();
    match source {
        Source::Manifests(folder) => {
            parts.spawn(on_thread("manifests", || {
                manifests::watch(folder, node, changes)
            })?);
        }
        Source::Api(access) => {
            let credentials = access.load().await?;
            rules.api_servers = credentials.addresses().await;
            let metrics = ApiMetrics::register(registry);
            parts.spawn(on_thread("api", || async move {
                let staleness = metrics.staleness.clone();
                let servers = Servers::new(credentials, metrics)?;
                tokio::select! {
                    ended = note_gaps(&staleness) => ended,
                    ended = api::watch(&servers, &node, wants_peers_out, &changes) => ended,
                    ended = events::publish(&servers, &node, notices) => ended,
                }
            })?);
        }
    }
    let lists = Lists {
        progress: Progress::Listing(Listing::default()),
        changes: changes_out,
    };
    Ok((Feed { lists, wants_peers }, events))
}

/// Syncs go on while a watch fails, so `sluice status` could not tell otherwise.
async fn note_gaps(staleness: &Staleness) -> Result<()> {
    /// A watch that has ended normally is replaced well within this.
    const LONGEST_GAP: Duration = Duration::from_secs(5);
    loop {
        vitals::note_watching(staleness.longest_gap() < LONGEST_GAP);
        sleep(LONGEST_GAP / 2).await;
    }
}
