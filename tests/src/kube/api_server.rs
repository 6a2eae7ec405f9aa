//! A real etcd and kube-apiserver, in the lab's own network namespace.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use serde_json::{Value, json};
use ureq::{
    http::{Method, Request},
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::etcd::{self, Etcd};
use crate::{
    Cluster,
    address::{API_SERVER, CLUSTER_IPS},
    confine::tool,
    daemon::{Daemon, output_of},
    scratch,
};

const PORT: u16 = 6443;
/// No secret: nothing outside the lab's namespaces can reach this server.
const TOKEN: &str = "lab";

pub struct ApiServer {
    client: Client,
    folder: PathBuf,
    kubeconfig: PathBuf,
    process: Mutex<Option<Daemon>>,
    pub(super) etcd: Etcd,
}

impl Cluster {
    /// It outlives the cluster, so whoever stops it starts it again.
    pub fn api_server(&self) -> Result<&'static ApiServer> {
        self.kubeconfig().and_then(|_| ApiServer::shared())
    }
}

impl ApiServer {
    /// The server of this process, started on first use. It ends with the PID namespace.
    pub fn shared() -> Result<&'static Self> {
        static SHARED: OnceLock<Result<ApiServer>> = OnceLock::new();
        SHARED
            .get_or_init(Self::new)
            .as_ref()
            .map_err(|error| anyhow!("{error:#}"))
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub fn request(&self, method: Method, path: &str, body: &str) -> Result<()> {
        self.client.request(method, path, body).map(drop)
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.client.request(
            Method::GET,
            path,
            "",
        )?)?)
    }

    /// Kills the server, and leaves etcd running.
    pub fn stop(&self) {
        self.process().take();
    }

    /// Starts the server unless it runs, and waits until it is ready.
    pub fn start(&self) -> Result<()> {
        let mut process = self.process();
        if process.is_some() {
            return Ok(());
        }
        let log = self.folder.join("server.log");
        let server = process.insert(Daemon::spawn(server()?.current_dir(&self.folder), &log)?);
        server.await_ready("kube-apiserver", || {
            self.request(Method::GET, "/readyz", "")?;
            // Once this exists, so do the namespace and the allocators that a Service needs.
            self.get("/api/v1/namespaces/default/services/kubernetes")
                .map(drop)
        })
    }

    pub fn restart(&self) -> Result<()> {
        self.stop();
        self.start()
    }

    /// Runs `work` while the server is down, and starts it again whatever comes of that.
    pub fn while_down<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.stop();
        let outcome = work();
        self.start().and(outcome)
    }

    /// Has etcd forget its history. Once the server has restarted, no watch can resume from before.
    pub fn compact(&self) -> Result<()> {
        self.etcd.compact().context("compacting etcd")
    }

    fn process(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new() -> Result<Self> {
        let folder = scratch("api-server")?;
        let address = API_SERVER.to_string();
        output_of(
            Command::new("ip").args(["address", "add", &address, "dev", "lo"]),
            "",
        )?;

        let identity = rcgen::generate_simple_self_signed([address])?;
        fs::write(folder.join("tls.crt"), identity.cert.pem())?;
        fs::write(folder.join("tls.key"), identity.signing_key.serialize_pem())?;
        fs::write(
            folder.join("tokens.csv"),
            format!("{TOKEN},lab,lab,system:masters\n"),
        )?;

        let server = Self {
            client: Client::trusting(identity.cert.der()),
            kubeconfig: write_kubeconfig(&folder)?,
            process: Mutex::default(),
            etcd: Etcd::start(&folder)?,
            folder,
        };
        server.start().map(|()| server)
    }
}

fn server() -> Result<Command> {
    let mut command = Command::new(tool("kube-apiserver")?);
    command
        .args([
            format!("--etcd-servers={}", etcd::URL),
            format!("--bind-address={API_SERVER}"),
            format!("--advertise-address={API_SERVER}"),
            format!("--secure-port={PORT}"),
            format!("--service-cluster-ip-range={CLUSTER_IPS}"),
        ])
        .args([
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            "--enable-priority-and-fairness=false",
        ]);
    Ok(command)
}

fn write_kubeconfig(folder: &Path) -> Result<PathBuf> {
    let cluster = json!({
        "server": format!("https://{API_SERVER}:{PORT}"),
        "certificate-authority": folder.join("tls.crt"),
    });
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "lab", "cluster": cluster }],
        "users": [{ "name": "lab", "user": { "token": TOKEN } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        "current-context": "lab",
    });
    let path = folder.join("kubeconfig");
    fs::write(&path, kubeconfig.to_string())?;
    Ok(path)
}

struct Client(ureq::Agent);

impl Client {
    fn trusting(certificate: &[u8]) -> Self {
        let root = Certificate::from_der(certificate).to_owned();
        #[expect(
            deprecated,
            reason = "ring builds quickly, and this link guards no secret"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&[root]))
            .unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(30)));
        Self(config.build().into())
    }

    fn request(&self, method: Method, path: &str, body: &str) -> Result<String> {
        let step = format!("{method} {path}");
        let request = Request::builder()
            .method(method)
            .uri(format!("https://{API_SERVER}:{PORT}{path}"))
            .header("Authorization", format!("Bearer {TOKEN}"))
            .header("Content-Type", "application/json")
            .body(body)?;
        let mut response = self.0.run(request)?;
        let reply = response.body_mut().read_to_string()?;
        ensure!(
            response.status().is_success(),
            "{step}: {}: {reply}",
            response.status()
        );
        Ok(reply)
    }
}
