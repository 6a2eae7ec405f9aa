//! Starts whichever source of objects the configuration names.

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, watch};

use super::{Parts, on_thread};
use crate::{
    config::Source,
    events::{self, Events},
    metrics::api::ApiMetrics,
    model::cluster::Change,
    plan::surroundings::Rules,
    source::{
        api::{self, Servers},
        manifests,
    },
};

/// A source that is this far ahead of the reconciler waits for it.
const CHANGES_IN_FLIGHT: usize = 1024;

pub struct Feed {
    pub changes: mpsc::Receiver<Change>,
    /// Whether all Nodes are to be watched.
    pub wants_peers: watch::Sender<bool>,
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
                let servers = Servers::new(credentials, metrics)?;
                tokio::select! {
                    ended = api::watch(&servers, &node, wants_peers_out, &changes) => ended,
                    ended = events::publish(&servers, &node, notices) => ended,
                }
            })?);
        }
    }
    let feed = Feed {
        changes: changes_out,
        wants_peers,
    };
    Ok((feed, events))
}
