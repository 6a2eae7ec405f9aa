//! A Service with a backend on every node, and its clients: pods, the hosts, and the outside.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    cluster::Cluster,
    traffic::{Client, Poller, under_load},
};

const LOCAL_NODE_PORT: u16 = 30080;
const NODE_PORT: u16 = 30081;
const HEALTH_CHECK_PORT: u16 = 32000;
const PATIENCE: Duration = Duration::from_secs(5);
/// Between two requests of one poller.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Workloads<'a> {
    cluster: &'a Cluster,
    /// For each node: a pod, the host, the NodePort, and the NodePort with the `Local` policy.
    pub clients: Vec<[Client; 4]>,
}

impl<'a> Workloads<'a> {
    pub fn start(cluster: &'a Cluster) -> Result<Self> {
        cluster.apply(include_str!("workloads.yaml"))?;
        for selector in ["app=web", "app=client", "app=host"] {
            cluster.await_pods(selector, &cluster.every_node())?;
        }
        let web = SocketAddr::new(cluster.cluster_ip("web")?, 80);
        let pods = cluster.settled_pods("daemonset", "client")?;
        let clients = cluster.nodes.iter().zip(pods).map(|(node, pod)| {
            [
                ("a pod", Some(pod), web),
                ("the host", Some(node.address), web),
                ("the NodePort", None, (node.address, NODE_PORT).into()),
                (
                    "the Local NodePort",
                    None,
                    (node.address, LOCAL_NODE_PORT).into(),
                ),
            ]
            .map(|(name, pod, frontend)| Client {
                name: format!("{name} on {}", node.name),
                pod,
                frontend,
                patience: PATIENCE * cluster.slowness,
            })
        });
        let workloads = Self {
            cluster,
            clients: clients.collect(),
        };
        workloads.are_balanced().map(|()| workloads)
    }

    /// No new connection may fail during `work`.
    pub fn polling(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        self.under_load(self.clients.iter().flatten().map(Client::poller), work)
    }

    /// No open connection may fail during `work`. Each client has about one to each backend.
    pub fn holding(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let clients = self.clients.iter().flatten();
        let held = clients.flat_map(|client| self.clients.iter().map(|_| client.holder()));
        under_load(held.collect::<Result<Vec<_>>>()?, self.pause() * 4, work)
    }

    pub fn under_load<'b>(
        &self,
        pollers: impl IntoIterator<Item = Poller<'b>>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        under_load(pollers, self.pause(), work)
    }

    fn pause(&self) -> Duration {
        PAUSE * self.cluster.slowness
    }

    pub fn have_healthy_nodes(&self) -> Result<()> {
        self.clients.iter().try_for_each(|[.., outside]| {
            let mut balancer = outside.clone();
            balancer.frontend.set_port(HEALTH_CHECK_PORT);
            balancer.connect()?.expect_healthy()
        })
    }

    pub fn are_balanced(&self) -> Result<()> {
        let pods = self.cluster.settled_pods("daemonset", "web")?;
        ensure!(pods.len() == self.clients.len(), "{pods:?}");
        for ([anywhere @ .., local], own) in self.clients.iter().zip(&pods) {
            let anywhere = anywhere.iter().map(|client| (client, &pods[..]));
            for (client, expected) in anywhere.chain([(local, &[*own][..])]) {
                let what = format!("{expected:?} answer {}, and no other pod", client.name);
                self.cluster.eventually(&what, || {
                    let answers = (0..5 * pods.len()).map(|_| client.ask());
                    let answers = answers.collect::<Result<BTreeSet<_>>>()?;
                    ensure!(
                        answers == expected.iter().copied().collect(),
                        "{answers:?} do"
                    );
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Only a proxy that is at work can follow that.
    pub fn replace_backends(&self) -> Result<()> {
        self.cluster.run("kubectl rollout restart daemonset/web")?;
        self.are_balanced()
    }
}
