//! The cluster, as its operator sees it: through a shell.

use std::{
    fs, net::IpAddr, os::unix::fs::symlink, path::PathBuf, process::Command, thread, time::Duration,
};

use anyhow::{Result, ensure};
use lab::{Daemon, Family, address::PODS, output_of, tail, within};

use crate::{
    control_plane::{self, API_NAME},
    images, manual,
    node::{Kind, Node},
};

/// For one step. Pods take seconds, and the kubelet waits ten before it tries one again.
const PATIENCE: Duration = Duration::from_mins(3);
const PAUSE: Duration = Duration::from_millis(400);

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// How many times as long things may take, which is more than once on an emulated CPU.
    pub slowness: u32,
    _control_plane: Vec<Daemon>,
    folder: PathBuf,
}

impl Cluster {
    pub fn start(kinds: &[Kind]) -> Result<Self> {
        let folder = lab::scratch("cluster")?;
        symlink(manual::workspace().join("helm"), folder.join("helm"))?;
        let has_guest = kinds.contains(&Kind::Guest);
        images::write(&folder, has_guest)?;
        // This is the lab's own network namespace.
        fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        let start = |(index, &kind)| Node::start(&folder, index, kind);
        let mut cluster = Self {
            _control_plane: control_plane::start(&folder)?,
            nodes: (0..).zip(kinds).map(start).collect::<Result<_>>()?,
            slowness: if has_guest { 10 } else { 1 },
            folder,
        };
        let ready = cluster.await_nodes();
        ready.map_err(|error| error.context(cluster.describe()))?;
        Ok(cluster)
    }

    fn await_nodes(&mut self) -> Result<()> {
        let names: Vec<_> = self.nodes.iter().map(|node| &*node.name).collect();
        let check = format!(
            "kubectl wait node {} --for=condition=Ready --timeout=5s
             kubectl get serviceaccount/default",
            names.join(" ")
        );
        within(PATIENCE * self.slowness, "the nodes are ready", || {
            thread::sleep(PAUSE * self.slowness);
            let mut nodes = self.nodes.iter_mut();
            match nodes.try_for_each(|node| node.init.ensure_running()) {
                Ok(()) => self.run(&check).map(|_| Ok(())),
                ended => Ok(ended),
            }
        })?
    }

    /// Runs `script` with the variables that the manual uses, and returns what it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        output_of(&mut self.shell(script), "")
    }

    pub fn apply(&self, manifest: &str) -> Result<()> {
        output_of(&mut self.shell("kubectl apply --filename=-"), manifest).map(drop)
    }

    /// Waits until what `script` prints passes `check`.
    pub fn await_output(&self, script: &str, check: impl Fn(&str) -> bool) -> Result<()> {
        self.eventually(&format!("`{script}` is as it should be"), || {
            let output = self.run(script)?;
            ensure!(check(&output), "it prints {output:?}");
            Ok(())
        })
    }

    pub fn eventually<T>(&self, what: &str, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        within(PATIENCE * self.slowness, what, || {
            attempt().inspect_err(|_| thread::sleep(PAUSE * self.slowness))
        })
    }

    /// Waits until `selector` picks one ready pod on each of `nodes`, and no other pod.
    pub fn await_pods(&self, selector: &str, nodes: &[usize]) -> Result<()> {
        let script = format!(
            "kubectl get pods --all-namespaces --selector={selector} --sort-by=.spec.nodeName \
             --output='jsonpath={{range .items[*]}}{{.spec.nodeName}}:{{.metadata.deletionTimestamp}}\
             {{.status.conditions[?(@.type==\"Ready\")].status}} {{end}}'"
        );
        let expected = nodes
            .iter()
            .map(|it| format!("{}:True", self.nodes[*it].name));
        self.await_output(&script, |pods| pods.split_whitespace().eq(expected.clone()))
    }

    pub fn every_node(&self) -> Vec<usize> {
        (0..self.nodes.len()).collect()
    }

    /// Words for a shell, which name the pod that `selector` picks on a node.
    pub fn pod_on(&self, node: usize, selector: &str) -> String {
        format!(
            "$(kubectl get pods --all-namespaces --selector={selector} \
             --field-selector=spec.nodeName={} \
             --output='jsonpath=--namespace={{.items[0].metadata.namespace}} {{.items[0].metadata.name}}')",
            self.nodes[node].name
        )
    }

    pub fn cluster_ip(&self, service: &str) -> Result<IpAddr> {
        let query = format!("kubectl get service/{service} --output=jsonpath={{.spec.clusterIP}}");
        Ok(self.run(&query)?.parse()?)
    }

    /// The addresses of a workload's pods by node, once only those of its last rollout are left.
    pub fn settled_pods(&self, kind: &str, name: &str) -> Result<Vec<IpAddr>> {
        self.run(&format!("kubectl rollout status {kind}/{name}"))?;
        let pods = format!("kubectl get pods --selector=app={name} --sort-by=.spec.nodeName");
        self.await_output(&pods, |table| !table.contains("Terminating"))?;
        let listed = self.run(&format!(
            "{pods} --field-selector=status.phase=Running --output='jsonpath={{.items[*].status.podIP}}'"
        ))?;
        let addresses = listed.split_whitespace().map(str::parse);
        Ok(addresses.collect::<Result<_, _>>()?)
    }

    /// What an operator would look at first.
    pub fn describe(&self) -> String {
        let report = self.run(
            "kubectl get pods --all-namespaces --output=wide
             kubectl get events --all-namespaces --field-selector=type=Warning,reason!=MissingClusterDNS
             kubectl logs --namespace=kube-system --selector=app.kubernetes.io/name=sluice \
                 --all-containers --ignore-errors --prefix --tail=20 2>&1 || true
             kubectl logs --namespace=kube-system --selector=app=kube-proxy --prefix --tail=10 2>&1 || true",
        );
        let mut parts = vec![report.unwrap_or_else(|error| error.to_string())];
        for Node { name, .. } in &self.nodes {
            let log = fs::read_to_string(self.folder.join(name).join("kubelet.log"));
            let log = log.unwrap_or_default();
            let errors: Vec<_> = log.lines().filter(|line| !line.starts_with('I')).collect();
            parts.push(format!("── {name} ──\n{}", tail(&errors.join("\n"))));
        }
        parts.join("\n")
    }

    pub fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("timeout");
        shell
            .arg((PATIENCE * self.slowness).as_secs().to_string())
            .args(["sh", "-ec", script])
            .current_dir(&self.folder)
            .env("HOME", &self.folder)
            .env("KUBECONFIG", self.folder.join("kubeconfig"))
            .env("NO_PROXY", "*")
            .env("API_HOST", API_NAME)
            .env("API_PORT", "6443")
            .env("POD_CIDR", PODS.get(Family::V4).to_string())
            .env("REPOSITORY", "localhost/sluice")
            .env("NODE", "node-0");
        shell
    }
}
