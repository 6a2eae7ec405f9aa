//! A client of the API server that connects as client-go's does.
//!
//! kube's own client has no HTTP/2, and so no pings. It also differs in which proxies it uses and
//! which certificates it trusts.

pub mod proxy;
mod trust;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use hyper::{
    Request, Uri,
    header::{AUTHORIZATION, HeaderValue, USER_AGENT},
};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt as _},
};
use prometheus_client::registry::Registry;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{
    BoxError, ServiceBuilder, ServiceExt as _,
    timeout::Timeout,
    util::{BoxCloneSyncService, MapRequestLayer},
};

use self::trust::Trust;
use super::metrics::ApiMetrics;

/// With the TLS handshake. It allows for two lost SYNs.
const CONNECT_PATIENCE: Duration = Duration::from_secs(4);
/// These two are client-go's.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_PATIENCE: Duration = Duration::from_secs(15);
/// A connection has failed by the time it has been silent for so long.
pub const LONGEST_SILENCE: Duration = PING_AFTER.saturating_add(PING_PATIENCE);
/// How much of an answer may wait in memory to be read.
const STREAM_WINDOW: u32 = 1 << 20;
const AGENT: &str = concat!("sluice/", env!("CARGO_PKG_VERSION"));

type Connector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

/// Reads the certificates' files anew, so a client that replaces a failed one follows their rotation.
pub fn new(config: &Config, proxy: Option<&Intercept>, metrics: ApiMetrics) -> Result<Client> {
    build(
        config,
        proxy,
        metrics,
        proxy::variable("DISABLE_HTTP2").is_none(),
    )
}

/// For `exec`, whose WebSocket only HTTP/1.1 can carry.
pub fn for_upgrades(config: &Config, proxy: Option<&Intercept>) -> Result<Client> {
    build(
        config,
        proxy,
        ApiMetrics::register(&mut Registry::default()),
        false,
    )
}

fn build(
    config: &Config,
    proxy: Option<&Intercept>,
    metrics: ApiMetrics,
    offers_http2: bool,
) -> Result<Client> {
    let mut tls = config.rustls_client_config()?;
    if let Some(trust) = Trust::of(config, tls.crypto_provider().clone())? {
        tls.dangerous().set_certificate_verifier(Arc::new(trust));
    }
    let connector = connector(proxy, &tls);
    let mut https = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        let name = name.try_into().context("tls-server-name")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let https = if offers_http2 {
        https.enable_all_versions().wrap_connector(connector)
    } else {
        https.enable_http1().wrap_connector(connector)
    };
    let transport = legacy::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_PATIENCE)
        .http2_keep_alive_while_idle(true)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .build::<_, Body>(BoxCloneSyncService::new(Timeout::new(
            https,
            CONNECT_PATIENCE,
        )));

    let mut config = config.clone();
    (config.headers).push((USER_AGENT, HeaderValue::from_static(AGENT)));
    let token = config.auth_info.token_file.take();
    let token = token.map(|path| TokenFile::open(path.into())).transpose()?;
    let service = ServiceBuilder::new()
        .layer(metrics)
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(MapRequestLayer::new(move |request| match &token {
            Some(token) => token.authorize(request),
            None => request,
        }))
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(transport);
    Ok(Client::new(service, config.default_namespace))
}

/// Returns a stream that leads to the server.
fn connector(proxy: Option<&Intercept>, tls: &ClientConfig) -> Connector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // These stand in for the pings where the server speaks only HTTP/1.1.
    tcp.set_keepalive(Some(PING_AFTER));
    tcp.set_keepalive_interval(Some(PING_PATIENCE / 3));
    tcp.set_tcp_user_timeout(Some(LONGEST_SILENCE));
    let Some(proxy) = proxy else {
        return Connector::new(tcp.map_response(MaybeHttpsStream::Http).map_err(Into::into));
    };
    if proxy::is_socks(proxy) {
        let mut socks = SocksV5::new(proxy::url(proxy), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        let socks = socks.map_response(MaybeHttpsStream::Http);
        return Connector::new(socks.map_err(Into::into));
    }
    let https = HttpsConnectorBuilder::new().with_tls_config(tls.clone());
    let https = https.https_or_http().enable_http1().wrap_connector(tcp);
    let mut tunnel = Tunnel::new(proxy::url(proxy), https);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Connector::new(tunnel.map_err(Into::into))
}

/// kube takes the line's end for a part of the token, and prefers a fixed token to the file.
#[derive(Clone)]
struct TokenFile {
    path: PathBuf,
    /// For when the file cannot be read.
    first: HeaderValue,
}

impl TokenFile {
    fn open(path: PathBuf) -> Result<Self> {
        let first = Self::read(&path).with_context(|| format!("token file {}", path.display()))?;
        Ok(Self { path, first })
    }

    fn read(path: &Path) -> Result<HeaderValue> {
        let token = fs::read_to_string(path)?;
        let mut header = HeaderValue::try_from(format!("Bearer {}", token.trim()))?;
        header.set_sensitive(true);
        Ok(header)
    }

    /// Requests are minutes apart, so each reads the file.
    fn authorize(&self, mut request: Request<Body>) -> Request<Body> {
        let header = Self::read(&self.path).unwrap_or_else(|_| self.first.clone());
        request.headers_mut().insert(AUTHORIZATION, header);
        request
    }
}
