//! The loop that turns changes into map writes. A lone change is written at once, and a burst is
//! whatever has queued up during the last sync.

use std::{collections::BTreeSet, mem, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use tokio::sync::{mpsc, watch};
use tracing::{debug, error, info};

use crate::{
    health::Health,
    kernel::maps::Maps,
    model::{
        cluster::{Change, Cluster, Listing, Progress},
        node::Node,
    },
    plan::surroundings::{Rules, Surroundings},
    reconcile::Reconciler,
};

const RETRY: Duration = Duration::from_secs(1);

pub async fn run(
    rules: Rules,
    node_ip: Option<IpAddr>,
    mut changes: mpsc::Receiver<Change>,
    mut addresses: watch::Receiver<BTreeSet<IpAddr>>,
    maps: Arc<Maps>,
    health: watch::Sender<Health>,
) -> Result<()> {
    let mut reconciler = Reconciler::adopt((&*maps).into())?;
    let mut cluster = listed(&mut changes).await?;
    let mut node = Node::default();
    let mut touched = BTreeSet::new();
    let mut burst = Vec::new();
    loop {
        // A node whose Node is deleted goes on as it was.
        if let Some(current) = cluster.node() {
            node = current.clone().with_primary(node_ip);
        }
        let surroundings = Surroundings::new(
            &rules,
            &node,
            cluster.service_cidrs(),
            &addresses.borrow_and_update(),
        );
        let report = reconciler.sync(&cluster, mem::take(&mut touched), surroundings);
        if report.written > 0 {
            maps.new_epoch()?;
            debug!("wrote {} map entries", report.written);
        }
        for (service, problem) in &report.refusals {
            error!("Service {service}: {problem}");
        }
        for failure in &report.failures {
            error!("{failure:#}");
        }
        let before = health.send_replace(Health {
            is_synced: true,
            is_node_eligible: cluster.node().is_some_and(|node| !node.is_draining),
        });
        if !before.is_synced {
            info!("serving {} Services", cluster.service_names().count());
        }

        let most = changes.max_capacity();
        tokio::select! {
            1.. = changes.recv_many(&mut burst, most) => {}
            changed = addresses.changed() => changed?,
            () = tokio::time::sleep(RETRY), if !report.failures.is_empty() => {}
        }
        for change in burst.drain(..) {
            cluster.apply(change, &mut touched);
        }
    }
}

async fn listed(changes: &mut mpsc::Receiver<Change>) -> Result<Cluster> {
    let mut listing = Listing::default();
    loop {
        match listing.apply(
            changes
                .recv()
                .await
                .context("the source of objects has ended")?,
        ) {
            Progress::Listing(partial) => listing = partial,
            Progress::Complete(cluster) => return Ok(cluster),
        }
    }
}
