//! Starts whichever source of objects the configuration names.

use anyhow::Result;
use kube::client::ClientBuilder;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, watch};

use super::{Parts, on_thread};
use crate::{
    config::Source,
    events::{self, Events},
    metrics::api::ApiMetrics,
    model::cluster::Change,
    plan::surroundings::Rules,
    source::{api, manifests},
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
        Source::Api { kubeconfig, master } => {
            let server = api::configure(kubeconfig.as_deref(), master).await?;
            rules.api_servers = api::server_addresses(&server).await;
            let metrics = ApiMetrics::register(registry, &server.cluster_url);
            let client = ClientBuilder::try_from(server)?
                .with_layer(&metrics)
                .build();
            parts.spawn(events::publish(client.clone(), node.clone(), notices));
            parts.spawn(api::watch(client, node, wants_peers_out, changes));
        }
    }
    let feed = Feed {
        changes: changes_out,
        wants_peers,
    };
    Ok((feed, events))
}
