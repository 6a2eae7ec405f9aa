//! Lists and watches the API server.

use std::{
    borrow::Cow, collections::BTreeMap, mem, net::SocketAddr, path::Path, pin::pin, time::Duration,
};

use anyhow::{Context as _, Result};
use futures::StreamExt as _;
use hyper::Uri;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{
    Api, Client, Resource,
    config::{KubeConfigOptions, Kubeconfig},
    core::DynamicResourceScope,
    runtime::watcher::{self, Event, watcher},
};
use serde::Deserialize;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::Changes;
use crate::model::{
    Object, Problems,
    cluster::{Change, Update},
    node::{NodeObject, ServiceCidrObject},
    peer::PeerObject,
    service::{OTHER_PROXY_LABEL, ServiceObject},
    slice::{HEADLESS_LABEL, SliceObject},
};

/// The server ends a watch after this long, so one that is silent for longer is dead.
const WATCH_SECONDS: u32 = 40;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const UNAVAILABLE_RETRY: Duration = Duration::from_mins(1);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// Without a kubeconfig, the pod's service account, if there is one.
pub async fn configure(kubeconfig: Option<&Path>, master: Option<Uri>) -> Result<kube::Config> {
    let Some(path) = kubeconfig else {
        return master
            .map(as_pod)
            .map_or_else(kube::Config::incluster, Ok)
            .context(
                "no kubeconfig is given, and there are no in-cluster credentials: \
             set --kubeconfig, or clientConnection.kubeconfig in --config, or use --manifests",
            );
    };
    let read = async {
        let mut file = Kubeconfig::read_from(path)?;
        // Before it is loaded, since the file then need not name a server.
        if let Some(master) = master {
            for cluster in file
                .clusters
                .iter_mut()
                .flat_map(|named| &mut named.cluster)
            {
                cluster.server = Some(master.to_string());
            }
        }
        kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await
    };
    read.await
        .with_context(|| format!("kubeconfig {}", path.display()))
}

fn as_pod(master: Uri) -> kube::Config {
    match kube::Config::incluster_dns() {
        // The token is never sent in the clear.
        Ok(mut config) if master.scheme_str() == Some("https") => {
            config.cluster_url = master;
            config
        }
        _ => kube::Config::new(master),
    }
}

/// The addresses that the server's URL stands for.
pub async fn server_addresses(config: &kube::Config) -> Vec<SocketAddr> {
    let url = &config.cluster_url;
    let default_port = if url.scheme_str() == Some("http") {
        80
    } else {
        443
    };
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let found = tokio::net::lookup_host((host, url.port_u16().unwrap_or(default_port))).await;
    found.map(Iterator::collect).unwrap_or_default()
}

/// Returns only when nobody listens to `changes` any more.
pub async fn watch(
    client: Client,
    node: String,
    wants_peers: watch::Receiver<bool>,
    changes: Changes,
) -> Result<()> {
    let all = || watcher::Config::default().timeout(WATCH_SECONDS);
    let services = all().labels(&format!("!{OTHER_PROXY_LABEL}"));
    let slices = all().labels(&format!("!{HEADLESS_LABEL}"));
    let node = all().fields(&format!("metadata.name={node}"));
    tokio::try_join!(
        follow::<ServiceObject>(&client, services, Change::Services, &changes),
        follow::<SliceObject>(&client, slices, Change::Slices, &changes),
        follow::<NodeObject>(&client, node, Change::Node, &changes),
        follow::<ServiceCidrObject>(&client, all(), Change::ServiceCidrs, &changes),
        follow_peers(&client, all(), wants_peers, &changes),
    )?;
    Ok(())
}

/// Every node watching every Node is a load on the server, so it lasts only while it is wanted.
async fn follow_peers(
    client: &Client,
    config: watcher::Config,
    mut is_wanted: watch::Receiver<bool>,
    changes: &Changes,
) -> Result<()> {
    loop {
        is_wanted.wait_for(|&is_wanted| is_wanted).await?;
        tokio::select! {
            ended = follow::<PeerObject>(client, config.clone(), Change::Peers, changes) => ended?,
            _ = is_wanted.wait_for(|&is_wanted| !is_wanted) => {}
        }
        changes.send(Change::PeersUnwatched).await?;
    }
}

async fn follow<O: Object>(
    client: &Client,
    config: watcher::Config,
    as_change: fn(Update<O::Compact>) -> Change,
    changes: &Changes,
) -> Result<()> {
    let mut events = pin!(watcher(Api::<Watched<O>>::all(client.clone()), config));
    let mut listing = BTreeMap::new();
    let (mut retry, mut has_listed) = (FIRST_RETRY, false);
    while let Some(event) = events.next().await {
        let update = match event {
            Ok(Event::Init) => {
                listing.clear();
                continue;
            }
            Ok(Event::InitApply(Watched(object))) => {
                let name = object.name();
                listing.extend(compact(object).map(|compact| (name, compact)));
                continue;
            }
            Ok(Event::InitDone) => Update::Listed(mem::take(&mut listing)),
            Ok(Event::Apply(Watched(object))) => Update::Changed(object.name(), compact(object)),
            Ok(Event::Delete(Watched(object))) => Update::Changed(object.name(), None),
            // ServiceCIDRs came with Kubernetes 1.33, and so did the right to read them.
            Err(error) if O::KIND == ServiceCidrObject::KIND && is_unavailable(&error) => {
                if !mem::replace(&mut has_listed, true) {
                    info!(
                        "ServiceCIDRs cannot be listed, so externalIPs are not checked against them"
                    );
                    changes
                        .send(as_change(Update::Listed(BTreeMap::new())))
                        .await?;
                }
                // A server that has just started refuses everybody for a moment.
                tokio::time::sleep(UNAVAILABLE_RETRY).await;
                continue;
            }
            Err(error) => {
                warn!("watching {}: {error}", O::PLURAL);
                tokio::time::sleep(retry).await;
                retry = LONGEST_RETRY.min(retry * 2);
                continue;
            }
        };
        (retry, has_listed) = (FIRST_RETRY, true);
        changes.send(as_change(update)).await?;
    }
    Ok(())
}

fn is_unavailable(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if matches!(status.code, 403 | 404))
}

fn compact<O: Object>(object: O) -> Option<O::Compact> {
    let (name, mut problems) = (object.name(), Problems::default());
    let compact = object.compact(&mut problems);
    for problem in problems.0 {
        error!("{} {name}: {problem}", O::KIND);
    }
    compact
}

/// Presents an [`Object`] to kube, so that the model need not know of it.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
struct Watched<O>(O);

impl<O: Object> Resource for Watched<O> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        O::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        O::GROUP.into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        O::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.metadata()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.metadata_mut()
    }
}
