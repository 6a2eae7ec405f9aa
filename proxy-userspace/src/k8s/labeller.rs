//! Keeps a label on just those Nodes whose agent is ready. kube-proxy's DaemonSet avoids that
//! label, so it leaves a node only when Sluice serves it, and comes back when Sluice no longer
//! does.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use futures::{AsyncBufReadExt as _, AsyncReadExt as _};
use k8s_openapi::{
    List,
    api::core::v1::{Node, Pod},
};
use kube::{
    api::{ListParams, Patch, PatchParams, WatchParams},
    core::{Request, Status},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{
    retry::{Backoff, answer_in},
    source::api::Servers,
};

const LABEL: &str = "sluice/ready";
const TIMEOUT: Duration = Duration::from_secs(30);
/// A label that somebody else has changed is put right after this long.
const WATCH_SECONDS: u32 = 30;
/// A rollout changes pods all the time, and each round lists them.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Labeller<'a> {
    pub servers: &'a Servers,
    /// Is told of each change and each failure.
    pub report: &'a dyn Fn(&str),
}

impl Labeller<'_> {
    /// Follows the pods that `selector` picks in `namespace`, for ever.
    pub async fn follow(&self, namespace: &str, selector: &str) {
        let pods = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
        let mut backoff = Backoff::default();
        loop {
            let (server, mut pause) = (self.servers.current(), PAUSE);
            if let Err(error) = self.round(&pods, selector).await {
                (self.report)(&format!("{error:#}"));
                self.servers.replace(&server);
                pause = backoff.after(answer_in(&error), Instant::now());
            } else {
                backoff = Backoff::default();
            }
            sleep(pause).await;
        }
    }

    /// Takes the label off every Node.
    pub async fn clear(&self) -> Result<()> {
        let server = self.servers.current();
        let cleared = self.label_only(&BTreeSet::new()).await;
        cleared.inspect_err(|_| self.servers.replace(&server))
    }

    /// Puts the labels right, and waits until a pod changes.
    async fn round(&self, pods: &Request, selector: &str) -> Result<()> {
        let listed = self.read(pods.list(&ListParams::default().labels(selector))?);
        let listed: List<Pod> = listed.await.context("listing the agents' pods")?;
        self.label_only(&ready_nodes(&listed.items)).await?;

        let watch = WatchParams::default().labels(selector);
        let watch = watch.timeout(WATCH_SECONDS).disable_bookmarks();
        let version = listed.metadata.resource_version.unwrap_or_default();
        let server = self.servers.current();
        let events = server.send(pods.watch(&watch, &version)?, TIMEOUT).await;
        let mut events = Box::pin(events.context("watching the agents' pods")?);
        // However the watch ends, the next round lists anew.
        let _ = timeout(TIMEOUT, events.fill_buf()).await;
        Ok(())
    }

    /// One Node's failure holds no other up.
    async fn label_only(&self, wanted: &BTreeSet<String>) -> Result<()> {
        let nodes = Request::new("/api/v1/nodes");
        let listed = self.read(nodes.list(&ListParams::default().labels(LABEL))?);
        let listed: List<Node> = listed.await.context("listing Nodes")?;
        let names = listed.items.into_iter().filter_map(|it| it.metadata.name);
        let labelled: BTreeSet<_> = names.collect();

        // A node with no proxy is more urgent than one with two.
        let lost = labelled.difference(wanted).map(|name| (name, None));
        let won = wanted.difference(&labelled).map(|it| (it, Some("true")));
        let mut outcome = Ok(());
        for (name, value) in lost.chain(won) {
            let patch = Patch::Merge(json!({ "metadata": { "labels": { LABEL: value } } }));
            let request = nodes.patch(name, &PatchParams::default(), &patch)?;
            match self.read::<Node>(request).await {
                Ok(_) if value.is_some() => (self.report)(&format!("Node {name} has {LABEL}")),
                Ok(_) => (self.report)(&format!("Node {name} no longer has {LABEL}")),
                Err(error) if answer_in(&error).is_some_and(Status::is_not_found) => {}
                Err(error) => outcome = Err(error.context(format!("labelling Node {name}"))),
            }
        }
        outcome
    }

    async fn read<T: DeserializeOwned>(&self, request: hyper::Request<Vec<u8>>) -> Result<T> {
        let mut body = Box::pin(self.servers.current().send(request, TIMEOUT).await?);
        let mut bytes = Vec::new();
        timeout(TIMEOUT, body.read_to_end(&mut bytes)).await??;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

/// A pod that is ending counts until it has ended, so that kube-proxy finds its ports free.
fn ready_nodes(pods: &[Pod]) -> BTreeSet<String> {
    let node_if_ready = |pod: &Pod| {
        let mut conditions = pod.status.as_ref()?.conditions.as_ref()?.iter();
        conditions.find(|it| it.type_ == "Ready" && it.status == "True")?;
        pod.spec.as_ref()?.node_name.clone()
    };
    pods.iter().filter_map(node_if_ready).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_ready_pod_is_enough_for_a_node() {
        let pod = |(node, ready)| {
            let conditions = json!([
                { "type": "PodScheduled", "status": "True" },
                { "type": "Ready", "status": ready },
            ]);
            let spec = json!({ "nodeName": node, "containers": [] });
            serde_json::from_value(json!({ "spec": spec, "status": { "conditions": conditions } }))
        };
        let states = [("surging", "False"), ("surging", "True"), ("bad", "False")];
        let mut pods = states.map(|state| pod(state).unwrap()).to_vec();
        pods.push(Pod::default());
        assert_eq!(ready_nodes(&pods), ["surging".to_owned()].into());
    }
}
