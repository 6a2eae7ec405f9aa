//! What `verify`, `preflight` and `shadow` share: they read the configuration and the objects as
//! the agent would.

use std::{collections::BTreeSet, env};

use anyhow::{Context as _, Result, ensure};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};
use futures::AsyncReadExt as _;
use hyper::{Request, header::CONTENT_TYPE};
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tokio::time::Duration;

use crate::{
    agent::{self, Vitals},
    cli::inspect::output::Output,
    config::{Config, Flags, Source},
    k8s::{
        metrics::ApiMetrics,
        source::{api, api::Servers, manifests},
    },
    model::cluster::{Cluster, Listing},
    node::devices,
    services::plan::node_state::NodeState,
};

/// The agent's whole command line is accepted, so that it can be pasted. Help shows only these.
const SHOWN: [&str; 8] = [
    "algorithm",
    "config",
    "failover",
    "fast-path",
    "hostname-override",
    "kubeconfig",
    "manifests",
    "master",
];

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    pub flags: AgentFlags,
    #[command(flatten)]
    pub output: Output,
}

pub struct AgentFlags {
    flags: Box<Flags>,
    pub are_given: bool,
}

impl AgentFlags {
    /// With no flag given, it takes those of this node's agent, if there has been one.
    pub fn config(&self) -> Result<Config> {
        let Some(command) = Vitals::read().command.filter(|_| !self.are_given) else {
            return Config::load(&self.flags);
        };
        let load = || {
            env::set_current_dir(&command.folder)?;
            let matches = parser().try_get_matches_from(&command.flags)?;
            Config::load(&Flags::from_arg_matches(&matches)?)
        };
        load().context("the agent's flags do not work here, so run this in its pod or give flags")
    }
}

fn parser() -> Command {
    Flags::augment_args(Command::new("run").no_binary_name(true))
}

impl Args for AgentFlags {
    fn augment_args(command: Command) -> Command {
        let own: Vec<_> = command.get_arguments().map(Arg::get_id).cloned().collect();
        Flags::augment_args(command).mut_args(|argument| {
            let is_shown = own.contains(argument.get_id())
                || argument.get_long().is_some_and(|it| SHOWN.contains(&it));
            argument.hide(!is_shown)
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for AgentFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given =
            |it: &Arg| matches.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine);
        Ok(Self {
            flags: Flags::from_arg_matches(matches)?.into(),
            are_given: parser().get_arguments().any(is_given),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(work)
}

pub enum Objects {
    Api(Servers),
    Manifests(std::path::PathBuf),
}

impl Objects {
    /// Adds the API server's addresses to the rules in `config`.
    pub async fn open(config: &mut Config) -> Result<Self> {
        let credentials = match &config.source {
            Source::Api(access) => access.load().await?,
            Source::Manifests(folder) => return Ok(Self::Manifests(folder.clone())),
        };
        config.rules.api_servers = credentials.addresses().await;
        let metrics = ApiMetrics::register(&mut Registry::default());
        Ok(Self::Api(Servers::new(credentials, metrics)?))
    }

    pub async fn list(&self, node: &str, wants_peers: bool) -> Result<Cluster> {
        let servers = match self {
            Self::Api(servers) => servers,
            Self::Manifests(folder) => {
                let lists = manifests::list(folder, node)?;
                return Listing::complete(lists).context("a list is missing");
            }
        };
        let mut cluster =
            Listing::complete(api::list(servers, node).await?).context("a list is missing")?;
        if wants_peers || cluster.has_direct_return() {
            cluster.apply(api::list_peers(servers).await?, &mut BTreeSet::new());
        }
        Ok(cluster)
    }

    /// Like [`Self::list`], but fails for whatever would keep an agent from becoming healthy, or
    /// from following changes.
    pub async fn list_for_agent(&self, config: &Config) -> Result<Cluster> {
        let node = &config.rules.node_name;
        let cluster = self.list(node, false).await?;
        for (group, resource) in [
            ("", "services"),
            ("discovery.k8s.io", "endpointslices"),
            ("", "nodes"),
        ] {
            ensure!(
                self.allows("watch", group, resource).await?,
                "these credentials may list {resource}, but not watch them"
            );
        }
        agent::check_independence(&config.rules, &cluster)?;
        ensure!(
            cluster.node().is_some(),
            "Node {node} does not exist: --hostname-override must be the name that \
             `kubectl get nodes` shows"
        );
        Ok(cluster)
    }

    /// Asks as `kubectl auth can-i` does. The server stores nothing for it.
    pub async fn allows(&self, verb: &str, group: &str, resource: &str) -> Result<bool> {
        const PATIENCE: Duration = Duration::from_secs(30);
        const LONGEST_ANSWER: u64 = 1 << 20;
        let Self::Api(servers) = self else {
            return Ok(true);
        };
        let wanted = json!({ "verb": verb, "group": group, "resource": resource });
        let review = json!({ "spec": { "resourceAttributes": wanted } });
        let request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string().into_bytes())?;
        let asked = async {
            let mut text = Vec::new();
            let body = servers.current().send(request, PATIENCE).await?;
            let mut body = std::pin::pin!(body.take(LONGEST_ANSWER));
            tokio::time::timeout(PATIENCE, body.read_to_end(&mut text)).await??;
            anyhow::Ok(serde_json::from_slice::<Value>(&text)?["status"]["allowed"] == true)
        };
        (asked.await).with_context(|| format!("asking for the right to {verb} {resource}"))
    }
}

pub fn node_state(config: &Config, cluster: &Cluster) -> Result<NodeState> {
    let node = cluster.node().cloned().unwrap_or_default();
    Ok(NodeState::new(
        &config.rules,
        &node.with_primary(config.node_ip),
        cluster.service_cidrs(),
        &devices::local_addresses()?,
    ))
}
