//! The API server's addresses. One is used until it fails, and then the next.

use std::{
    cell::RefCell,
    fmt, io,
    net::SocketAddr,
    ops::Range,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use futures::{AsyncBufRead, TryStreamExt as _};
use http_body_util::{BodyExt as _, Collected, Limited};
use hyper::{Request, Response, Uri, header::RETRY_AFTER};
use hyper_util::client::proxy::matcher::Intercept;
use kube::{
    Client, Config,
    client::Body,
    config::{Cluster, KubeConfigOptions, Kubeconfig},
    core::{Status, response::StatusDetails},
};
use prometheus_client::registry::Registry;
use tracing::{info, warn};

use crate::k8s::{
    client::{self, proxy},
    metrics::{ApiMetrics, host_of},
};

/// client-go's.
const WATCH_SECONDS: Range<u32> = 300..600;
const LONGEST_REFUSAL: usize = 64 << 10;

/// How to reach the API server, as the operator has said.
#[derive(Clone)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub masters: Vec<Uri>,
    pub watch_seconds: Option<u32>,
}

/// The same with the credentials read: one configuration for each address, and at least one.
pub struct Credentials {
    configs: Vec<(Config, Option<Intercept>)>,
    watch_seconds: Option<u32>,
}

impl Access {
    pub async fn load(&self) -> Result<Credentials> {
        let masters = self.masters.iter().map(Some);
        let mut configs = Vec::new();
        for master in masters.chain(self.masters.is_empty().then_some(None)) {
            let (config, proxy_url) = match &self.kubeconfig {
                Some(path) => (from_file(path, master).await)
                    .with_context(|| format!("kubeconfig {}", path.display()))?,
                None => (as_pod(master)?, None),
            };
            let proxy = proxy::choose(&config.cluster_url, proxy_url.as_deref(), proxy::variable)?;
            if let Some(proxy) = &proxy {
                let server = host_of(&config.cluster_url);
                info!(
                    "the API server {server} is reached through {}",
                    proxy::url(proxy)
                );
            }
            // Bad credentials are to stop the start.
            let unused = ApiMetrics::register(&mut Registry::default());
            client::new(&config, proxy.as_ref(), unused)?;
            configs.push((config, proxy));
        }
        Ok(Credentials {
            configs,
            watch_seconds: self.watch_seconds,
        })
    }
}

async fn from_file(path: &Path, master: Option<&Uri>) -> Result<(Config, Option<String>)> {
    from_kubeconfig(Kubeconfig::read_from(path)?, master).await
}

/// Also returns the cluster's `proxy-url`.
pub async fn from_kubeconfig(
    mut file: Kubeconfig,
    master: Option<&Uri>,
) -> Result<(Config, Option<String>)> {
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
    let cluster = current_cluster(&file).cloned().unwrap_or_default();
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    if cluster.certificate_authority_data.is_none() {
        config.root_cert_file = cluster.certificate_authority.map(PathBuf::from);
    }
    Ok((config, cluster.proxy_url.filter(|url| !url.is_empty())))
}

fn current_cluster(file: &Kubeconfig) -> Option<&Cluster> {
    let current = file.current_context.as_ref()?;
    let context = file.contexts.iter().find(|it| it.name == *current)?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = file.clusters.iter().find(|it| it.name == *name)?;
    cluster.cluster.as_ref()
}

/// With the pod's service account, if there is one.
fn as_pod(master: Option<&Uri>) -> Result<Config> {
    let Some(master) = master.cloned() else {
        return Config::incluster().context(
            "no kubeconfig is given, and there are no in-cluster credentials: \
             set --kubeconfig, or clientConnection.kubeconfig in --config, or use --manifests",
        );
    };
    Ok(match Config::incluster_dns() {
        // The token is never sent in the clear.
        Ok(mut config) if master.scheme_str() == Some("https") => {
            config.cluster_url = master;
            config
        }
        _ => Config::new(master),
    })
}

impl Credentials {
    /// The addresses that the agent connects to: each server's, or its proxy's.
    pub async fn addresses(&self) -> Vec<SocketAddr> {
        let mut addresses = Vec::new();
        for (config, proxy) in &self.configs {
            let url = proxy.as_ref().map_or(&config.cluster_url, Intercept::uri);
            let found = tokio::net::lookup_host(proxy::host_and_port(url));
            addresses.extend(found.await.into_iter().flatten());
        }
        addresses
    }
}

pub struct Servers {
    credentials: Credentials,
    current: RefCell<Rc<Server>>,
    pub(super) metrics: ApiMetrics,
}

/// One address, and the connections to it.
pub struct Server {
    client: Client,
    watch_seconds: Option<u32>,
    place: usize,
    host: String,
}

impl Servers {
    pub fn new(credentials: Credentials, metrics: ApiMetrics) -> Result<Self> {
        Ok(Self {
            current: Rc::new(Server::new(&credentials, 0, &metrics)?).into(),
            credentials,
            metrics,
        })
    }

    pub fn current(&self) -> Rc<Server> {
        self.current.borrow().clone()
    }

    pub(super) fn count(&self) -> usize {
        self.credentials.configs.len()
    }

    /// Moves on from `failed`, unless another watch has. Even if the address stays the same, the
    /// connections do not: those that lay idle may be as dead as the one that has failed.
    pub(in crate::k8s) fn replace(&self, failed: &Rc<Server>) {
        if Rc::ptr_eq(failed, &self.current()) {
            match Server::new(
                &self.credentials,
                (failed.place + 1) % self.count(),
                &self.metrics,
            ) {
                Ok(next) => drop(self.current.replace(next.into())),
                Err(error) => warn!("making a new client of the API server: {error:#}"),
            }
        }
    }
}

impl Server {
    fn new(credentials: &Credentials, place: usize, metrics: &ApiMetrics) -> Result<Self> {
        let (config, proxy) = &credentials.configs[place];
        let host = host_of(&config.cluster_url).to_owned();
        Ok(Self {
            client: client::new(config, proxy.as_ref(), metrics.of_host(&host))?,
            watch_seconds: credentials.watch_seconds,
            place,
            host,
        })
    }

    /// For the next watch. Nodes that have started together drift apart by it.
    pub(super) fn watch_seconds(&self) -> u32 {
        (self.watch_seconds).unwrap_or_else(|| fastrand::u32(WATCH_SECONDS))
    }

    pub async fn send(
        &self,
        request: Request<Vec<u8>>,
        patience: Duration,
    ) -> Result<impl AsyncBufRead + use<>> {
        let answer = tokio::time::timeout(patience, async {
            let response = self.client.send(request.map(Body::from)).await?;
            if !response.status().is_success() {
                return Err(kube::Error::Api(refusal(response).await.boxed()));
            }
            Ok(response.into_body().into_data_stream())
        });
        let body = (answer.await).map_err(|_| anyhow!("no answer in {patience:?}"))??;
        Ok(body.map_err(io::Error::other).into_async_read())
    }
}

/// Keeps `Retry-After`, which kube's own reading of a refusal loses.
async fn refusal(response: Response<Body>) -> Status {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, LONGEST_REFUSAL).collect().await;
    let body = body.map(Collected::to_bytes).unwrap_or_default();
    let status = serde_json::from_slice(&body).unwrap_or_else(|_| {
        let plain = || String::from_utf8_lossy(&body).chars().take(200).collect();
        let text = super::protobuf::refusal(&body).map_or_else(plain, str::to_owned);
        Status::failure(text.trim(), &head.status.to_string())
    });
    let mut status = status.with_code(head.status.as_u16());
    let header = head.headers.get(RETRY_AFTER);
    if let Some(seconds) = header.and_then(|it| it.to_str().ok()?.parse().ok()) {
        status.details = Some(StatusDetails {
            name: String::new(),
            group: String::new(),
            kind: String::new(),
            uid: String::new(),
            causes: Vec::new(),
            retry_after_seconds: seconds,
        });
    }
    status
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)
    }
}
