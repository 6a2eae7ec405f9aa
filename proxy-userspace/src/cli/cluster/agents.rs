//! Finds each node's agent, and asks many of them at once.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use futures::{Stream, StreamExt as _, stream};
use kube::api::ListParams;
use serde::de::DeserializeOwned;

use super::{
    api::Api,
    dns_label,
    objects::{Node, Pod},
};

const AGENT_LABELS: &str = "app.kubernetes.io/name=sluice,app.kubernetes.io/component=agent";
/// Each holds a connection to the API server, and may have a node list all Services.
const NODES_AT_ONCE: usize = 64;

#[derive(Args)]
#[command(next_help_heading = "Which nodes")]
pub struct Selection {
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace that the chart is installed in
    #[arg(long, global = true, value_name = "NAME", default_value = "kube-system", value_parser = dns_label)]
    agent_namespace: String,
    /// Only these nodes
    #[arg(
        long = "node",
        global = true,
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    nodes: Vec<String>,
    /// Only the nodes with these labels
    #[arg(long, short = 'l', global = true, value_name = "LABELS")]
    selector: Option<String>,
    /// How long to wait for each answer
    #[arg(long, global = true, value_name = "SECONDS", default_value_t = 15, value_parser = value_parser!(u16).range(1..=3600))]
    timeout: u16,
}

pub struct Agents {
    pub api: Api,
    /// In the order of their nodes' names.
    pub all: Vec<Agent>,
    /// As during a move from kube-proxy.
    pub nodes_without: Vec<String>,
}

pub struct Agent {
    pub node: Node,
    pub pod: Pod,
    /// Those that a rollout has yet to start, or to end.
    pub other_pods: Vec<Pod>,
}

impl Agent {
    pub fn name(&self) -> &str {
        &self.node.metadata.name
    }
}

impl Agents {
    pub async fn find(selection: &Selection) -> Result<Self> {
        let Selection {
            kubeconfig,
            context,
            agent_namespace,
            nodes: wanted,
            selector,
            timeout,
        } = selection;
        let patience = Duration::from_secs((*timeout).into());
        let api = Api::connect(
            kubeconfig.as_deref(),
            context.as_deref(),
            agent_namespace,
            patience,
        )
        .await?;
        let filter = ListParams {
            label_selector: selector.clone(),
            ..ListParams::default()
        };
        let mut nodes: Vec<Node> = api.list("/api/v1/nodes", filter).await?;
        let is_there = |name: &&String| nodes.iter().any(|node| node.metadata.name == **name);
        if let Some(name) = wanted.iter().find(|name| !is_there(name)) {
            bail!("--node: there is no Node {name:?}");
        }
        nodes.retain(|node| wanted.is_empty() || wanted.contains(&node.metadata.name));
        ensure!(!nodes.is_empty(), "no Node is selected");
        nodes.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));

        let filter = ListParams::default().labels(AGENT_LABELS);
        let mut pods = BTreeMap::<_, Vec<_>>::new();
        for pod in api.list::<Pod>(&api.path_of("pods"), filter).await? {
            pods.entry(pod.spec.node_name.clone())
                .or_default()
                .push(pod);
        }
        let (mut all, mut nodes_without) = (Vec::new(), Vec::new());
        for node in nodes {
            let mut other_pods = pods.remove(&node.metadata.name).unwrap_or_default();
            other_pods.sort_by_key(Pod::rank);
            match other_pods.pop() {
                Some(pod) => all.push(Agent {
                    node,
                    pod,
                    other_pods,
                }),
                None => nodes_without.push(node.metadata.name),
            }
        }
        ensure!(
            !all.is_empty(),
            "no selected node has an agent's pod in the namespace {agent_namespace}; --agent-namespace names another"
        );
        Ok(Self {
            api,
            all,
            nodes_without,
        })
    }

    /// Runs a command of the node's CLI.
    pub async fn ask<T: DeserializeOwned>(&self, agent: &Agent, arguments: &[&str]) -> Result<T> {
        let pod = &agent.pod.metadata.name;
        if let Some(hindrance) = agent.pod.hindrance() {
            bail!("pod {pod} is not running: {hindrance}");
        }
        self.api.ask(pod, arguments).await
    }
}

/// Returns the outcomes as they come, so that a silent node holds up no other.
pub fn concurrently<F: Future>(
    visits: impl IntoIterator<Item = F>,
) -> impl Stream<Item = F::Output> {
    stream::iter(visits).buffer_unordered(NODES_AT_ONCE)
}
