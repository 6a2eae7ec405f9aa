//! The agent's configuration: its flags, and kube-proxy's file.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::{Args, ValueEnum};
use proxy_common::{node::FastPath, time::Timeouts};
use serde::Deserialize;

use crate::{
    devices, document,
    model::{Problem, parse_cidr},
    plan::surroundings::{NodePortAddresses, Rules},
};

#[derive(Args)]
pub struct Flags {
    /// A KubeProxyConfiguration, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME")]
    hostname_override: Option<String>,
    /// Read Services, EndpointSlices and the Node from this folder, not from an API server
    #[arg(long, value_name = "DIR")]
    manifests: Option<PathBuf>,
    /// Which flows skip netfilter
    #[arg(long, value_enum, default_value_t)]
    fast_path: FastPathFlag,
    /// Run the shortcut for transit traffic in native XDP on these devices
    #[arg(long, value_name = "DEV", value_delimiter = ',')]
    xdp: Vec<String>,
    /// Room for confirmed flows [default: by the node's memory]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(16..=1 << 24))]
    max_flows: Option<u32>,
    /// How much to log: from 4 on, the programs' debug events too
    #[arg(long, short, default_value_t = 0)]
    v: u32,
    /// Attach as on a kernel without TCX. For tests.
    #[arg(long, hide = true)]
    prefer_clsact: bool,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum FastPathFlag {
    /// None
    #[default]
    Off,
    /// All that can, from their first packet. For nodes with no NetworkPolicy or firewall
    All,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    #[serde(rename = "clusterCIDR")]
    cluster_cidr: String,
    client_connection: ClientConnection,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClientConnection {
    kubeconfig: String,
}

pub enum Source {
    Api { kubeconfig: Option<PathBuf> },
    Manifests(PathBuf),
}

pub struct Config {
    pub source: Source,
    pub rules: Rules,
    pub devices: devices::Options,
    pub fast_path: FastPath,
    pub timeouts: Timeouts,
    pub max_flows: u32,
    pub health_address: SocketAddr,
    pub verbosity: u32,
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self> {
        let (file, cluster_cidrs) = match &flags.config {
            Some(path) => read(path).with_context(|| format!("--config {}", path.display()))?,
            None => Default::default(),
        };
        let node_name = match &flags.hostname_override {
            Some(name) => name.clone(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        let node_name = node_name.trim().to_lowercase();
        ensure!(!node_name.is_empty(), "--hostname-override is empty");
        let kubeconfig = Some(file.client_connection.kubeconfig).filter(|path| !path.is_empty());
        let fast_path = match flags.fast_path {
            FastPathFlag::Off => FastPath::OFF,
            FastPathFlag::All => FastPath::ALL,
        };
        Ok(Self {
            source: match &flags.manifests {
                Some(folder) => {
                    fs::read_dir(folder)
                        .with_context(|| format!("--manifests {}", folder.display()))?;
                    Source::Manifests(folder.clone())
                }
                None => Source::Api {
                    kubeconfig: kubeconfig.map(PathBuf::from),
                },
            },
            rules: Rules {
                node_name,
                cluster_cidrs,
                node_port_addresses: NodePortAddresses {
                    localhost: true,
                    ..NodePortAddresses::default()
                },
                ..Rules::default()
            },
            devices: devices::Options {
                xdp: flags.xdp.clone(),
                has_fast_path: fast_path != FastPath::OFF,
                prefer_clsact: flags.prefer_clsact,
                ..devices::Options::default()
            },
            fast_path,
            timeouts: Timeouts::default(),
            max_flows: match flags.max_flows {
                Some(flows) => flows,
                None => flows_for(nix::sys::sysinfo::sysinfo()?.ram_total()),
            },
            health_address: (Ipv4Addr::UNSPECIFIED, 10256).into(),
            verbosity: flags.v,
        })
    }
}

/// A full table then takes at most a sixty-fourth of the node's memory.
fn flows_for(memory: u64) -> u32 {
    1 << (memory / (32 << 10)).max(1).ilog2().clamp(16, 21)
}

fn read(path: &Path) -> Result<(File, Vec<ipnet::IpNet>)> {
    let documents = document::read(path)?;
    let is_ours =
        |document: &&document::Document| document.text("kind") == Some("KubeProxyConfiguration");
    let Some(document) = documents.iter().find(is_ours) else {
        bail!("it has no document of kind KubeProxyConfiguration");
    };
    let located =
        |problem: Problem| anyhow!("line {}: {problem}", document.line_of(&problem.field));
    let file: File = document.decode().map_err(located)?;
    let cidrs = file
        .cluster_cidr
        .split_terminator(',')
        .map(parse_cidr)
        .collect::<Result<_, _>>();
    let cidrs = cidrs.map_err(|cause| located(Problem::new("clusterCIDR", cause)))?;
    Ok((file, cidrs))
}
