//! The Service proxy of a node: Sluice, or the real kube-proxy in its place.

mod newcomer;

use std::{
    fmt, fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub use self::newcomer::Newcomer;
use crate::{
    Machine, UPLINK, address::PODS, confine::tool, daemon::Daemon, eventually, kube::store::Store,
    scratch, sluice_binary,
};

const HEALTH_PORT: u16 = 10256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// With `xdp`, also in native XDP on the uplink.
    Sluice {
        fast_path: FastPath,
        xdp: bool,
    },
    KubeProxy(KubeProxyMode),
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPath {
    Off,
    Established,
    Policy,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeProxyMode {
    Iptables,
    Nftables,
}

impl Proxy {
    pub const SLUICE_OFF: Self = Self::Sluice {
        fast_path: FastPath::Off,
        xdp: false,
    };
    pub const SLUICE_ESTABLISHED: Self = Self::Sluice {
        fast_path: FastPath::Established,
        xdp: false,
    };
    pub const SLUICE_WITH_XDP: Self = Self::Sluice {
        fast_path: FastPath::Policy,
        xdp: true,
    };
    /// The default.
    pub const SLUICE: Self = Self::Sluice {
        fast_path: FastPath::Policy,
        xdp: false,
    };
    pub const SLUICE_ALL: Self = Self::Sluice {
        fast_path: FastPath::All,
        xdp: false,
    };
    pub const SLUICE_XDP: Self = Self::Sluice {
        fast_path: FastPath::All,
        xdp: true,
    };
    pub const IPTABLES: Self = Self::KubeProxy(KubeProxyMode::Iptables);
    pub const NFTABLES: Self = Self::KubeProxy(KubeProxyMode::Nftables);
}

impl FastPath {
    fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Established => "established",
            Self::Policy => "policy",
            Self::All => "all",
        }
    }
}

impl KubeProxyMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Sluice {
                fast_path,
                xdp: true,
            } => write!(f, "sluice_{}_xdp", fast_path.name()),
            Self::Sluice {
                fast_path,
                xdp: false,
            } => write!(f, "sluice_{}", fast_path.name()),
            Self::KubeProxy(mode) => write!(f, "kube_proxy_{}", mode.name()),
            Self::None => f.write_str("no_proxy"),
        }
    }
}

/// A proxy's process, which can be stopped and started again.
pub struct Agent {
    proxy: Proxy,
    node: Arc<Machine>,
    config: PathBuf,
    defaults: Value,
    log: PathBuf,
    manifests: Option<PathBuf>,
    process: Mutex<Option<Daemon>>,
}

impl Agent {
    pub(crate) fn new(proxy: Proxy, node: Arc<Machine>, store: &Store) -> Result<Self> {
        let folder = scratch(&format!("{node}-{proxy}"))?;
        let config = folder.join("config.json");
        let defaults = configuration(proxy, store);
        fs::write(&config, defaults.to_string())?;
        Ok(Self {
            proxy,
            node,
            config,
            defaults,
            log: folder.join("agent.log"),
            manifests: store.manifests().map(PathBuf::from),
            process: Mutex::default(),
        })
    }

    pub fn proxy(&self) -> Proxy {
        self.proxy
    }

    /// Has the next start read the lab's KubeProxyConfiguration with `fields` in place of its own.
    pub fn configure(&self, fields: &Value) -> Result<()> {
        let mut config = self.defaults.clone();
        for (name, value) in fields.as_object().context("the fields are no object")? {
            config[name] = value.clone();
        }
        Ok(fs::write(&self.config, config.to_string())?)
    }

    /// Starts the agent, and waits until it is healthy.
    pub fn start(&self) -> Result<()> {
        self.start_with(&[])
    }

    /// Like [`Self::start`], with more flags.
    pub fn start_with(&self, flags: &[&str]) -> Result<()> {
        let Some(mut command) = self.command(None)? else {
            return Ok(());
        };
        self.start_as(command.args(flags))
    }

    /// Like [`Self::start_with`], with `variables` such as `A=b` in its environment.
    pub fn start_in(&self, variables: &[&str], flags: &[&str]) -> Result<()> {
        let usual = self.command(None)?.context("the node has no proxy")?;
        let mut command = Command::new(tool("env")?);
        command.args(variables).arg(usual.get_program());
        self.start_as(command.args(usual.get_args()).args(flags))
    }

    /// Like [`Self::start`], with a whole other command line.
    pub fn start_as(&self, command: &mut Command) -> Result<()> {
        let mut process = self.process();
        ensure!(process.is_none(), "the agent of {} runs already", self.node);
        let daemon = process.insert(self.node.enter(|| Daemon::spawn(command, &self.log))?);
        daemon.await_ready(&format!("{} on {}", self.proxy, self.node), || {
            let (status, body) = self.get(HEALTH_PORT, "/healthz")?;
            ensure!(status == 200, "/healthz says {status}: {body}");
            Ok(())
        })
    }

    /// Sends SIGTERM, and waits for the end.
    pub fn stop(&self) -> Result<ExitStatus> {
        self.process()
            .take()
            .context("the agent is not running")?
            .terminate()
    }

    /// Sends SIGKILL, and waits for the end.
    pub fn kill(&self) -> Result<()> {
        self.process()
            .take()
            .context("the agent is not running")
            .map(drop)
    }

    /// A scenario may start kube-proxy in Sluice's place.
    pub(crate) fn is_sluice(&self) -> bool {
        let is_kube_proxy = |pid| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it.ends_with("kube-proxy"))
        };
        matches!(self.proxy, Proxy::Sluice { .. }) && !self.pid().is_ok_and(is_kube_proxy)
    }

    pub fn pid(&self) -> Result<u32> {
        self.process()
            .as_ref()
            .map(Daemon::pid)
            .context("the agent is not running")
    }

    pub fn config_file(&self) -> &Path {
        &self.config
    }

    pub fn manifests(&self) -> Option<&Path> {
        self.manifests.as_deref()
    }

    /// What the agent has printed, over all of its runs.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits for a line of the log that has all of `words`.
    pub fn logs(&self, words: &[&str]) -> Result<()> {
        eventually(&format!("the agent logs {words:?}"), || {
            let has_words = |line: &str| words.iter().all(|word| line.contains(word));
            ensure!(self.log().lines().any(has_words), "no line has them");
            Ok(())
        })
    }

    /// The status and body of an HTTP request to the node's loopback address.
    pub fn get(&self, port: u16, path: &str) -> Result<(u16, String)> {
        self.node.enter(|| {
            let request = ureq::get(format!("http://127.0.0.1:{port}{path}")).config();
            let mut response = request
                .proxy(None)
                .http_status_as_error(false)
                .timeout_global(Some(Duration::from_secs(5)))
                .build()
                .call()?;
            Ok((
                response.status().as_u16(),
                response.body_mut().read_to_string()?,
            ))
        })
    }

    /// Whether the agent is meant to be running. Fails if it ended without being told to.
    pub(crate) fn is_up(&self) -> Result<bool> {
        match self.process().as_mut() {
            Some(daemon) => daemon.ensure_running().map(|()| true),
            None => Ok(self.proxy == Proxy::None),
        }
        .with_context(|| format!("the agent of {}", self.node))
    }

    fn command(&self, binary: Option<&Path>) -> Result<Option<Command>> {
        let mut command = match self.proxy {
            Proxy::None => return Ok(None),
            Proxy::KubeProxy(_) => Command::new(tool("kube-proxy")?),
            Proxy::Sluice { fast_path, xdp } => {
                // After an exec, root has exactly the capabilities of its bounding set.
                let mut command = Command::new(tool("setpriv")?);
                command
                    .args([
                        "--bounding-set=-all,+bpf,+net_admin,+perfmon",
                        "--inh-caps=-all",
                    ])
                    .arg(binary.map_or_else(sluice_binary, |path| Ok(path.to_owned()))?)
                    .arg("run")
                    // So a released build gets its own default.
                    .args(
                        (fast_path != FastPath::Policy)
                            .then(|| format!("--fast-path={}", fast_path.name())),
                    )
                    .args(xdp.then(|| format!("--xdp={UPLINK}")));
                if let Some(folder) = &self.manifests {
                    command.arg("--manifests").arg(folder);
                }
                command
            }
        };
        command.arg(format!("--config={}", self.config.display()));
        command.arg(format!("--hostname-override={}", self.node));
        Ok(Some(command))
    }

    fn process(&self) -> MutexGuard<'_, Option<Daemon>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn configuration(proxy: Proxy, store: &Store) -> Value {
    let mut config = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clusterCIDR": PODS.to_string(),
        // Both defaults would change settings of the real machine.
        "conntrack": { "maxPerCore": 0 },
        "oomScoreAdj": 0,
    });
    if let Some(kubeconfig) = store.kubeconfig() {
        config["clientConnection"] = json!({ "kubeconfig": kubeconfig });
    }
    if let Proxy::KubeProxy(mode) = proxy {
        config["mode"] = mode.name().into();
        config[mode.name()] = json!({ "minSyncPeriod": "1ms" });
    }
    config
}
