//! The move from kube-proxy and each way back, while every node is asked from a pod, from its host
//! and from outside. The manual's `$NODE` is the first node.

use anyhow::{Context, Result, ensure};
use lab::{Family, address::PODS};
use serde_json::{Map, json};

use crate::{
    cluster::Cluster,
    journeys::{AGENTS, is_clean, write_values},
    manual::commands,
    workloads::Workloads,
};

const KUBE_PROXIES: &str = "app=kube-proxy";
const CLEANUPS: &str = "app.kubernetes.io/component=cleanup";
const UPGRADE: &str = "helm upgrade sluice helm/sluice --namespace=kube-system --reuse-values";

pub struct Move<'a> {
    cluster: &'a Cluster,
    pub workloads: Workloads<'a>,
}

pub fn over_and_back(cluster: &Cluster) -> Result<()> {
    let journey = Move::prepare(cluster, &["iptables", "nftables", "iptables"])?;
    journey.step("the rehearsal", Move::rehearse)?;
    journey.step("preflight by kubectl debug", Move::debug_the_node)?;
    journey.step(
        "a move to an image that is missing",
        Move::move_to_a_bad_image,
    )?;
    journey.step("a move to an agent with no rights", Move::fail_to_move)?;
    journey.step("the canary", |it| {
        // This makes the binding again.
        cluster.run(UPGRADE)?;
        it.canary()?;
        it.workloads.replace_backends()
    })?;
    journey.step("the other nodes", Move::finish)?;
    journey.step(
        "one node's way back to a slow kube-proxy",
        Move::return_slowly,
    )?;
    journey.step("the manual's uninstall", Move::uninstall)
}

pub fn every_way_out(cluster: &Cluster) -> Result<()> {
    let journey = Move::prepare(cluster, &["nftables", "iptables", "nftables"])?;
    journey.step("the move", Move::finish)?;
    journey.step("removing two nodes' labels", |it| {
        it.change("kubectl label nodes node-0 node-1 proxy-", &[2])?;
        it.workloads.replace_backends()
    })?;
    journey.step("a bare uninstall", |it| {
        it.finish()?;
        it.change("helm uninstall sluice --namespace=kube-system", &[])?;
        it.workloads.replace_backends()
    })?;
    journey.step("the manual's uninstall", |it| {
        let install = "helm install sluice helm/sluice -n kube-system --values=sluice.yaml";
        it.change(install, &cluster.every_node())?;
        it.uninstall()
    })
}

impl<'a> Move<'a> {
    /// `modes` are kube-proxy's, one for each node.
    pub fn prepare(cluster: &'a Cluster, modes: &[&str]) -> Result<Self> {
        start_kube_proxy(cluster, modes)?;
        write_values(cluster)?;
        let [install] = commands("moving.md", "Prepare")?;
        let [patch, _] = commands("moving.md", "Canary")?;
        cluster.run(&install)?;
        cluster.run(&patch)?;
        let workloads = Workloads::start(cluster)?;
        Ok(Self { cluster, workloads })
    }

    /// No new connection may fail during `work`.
    pub fn step(&self, name: &str, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        println!("{name}");
        let outcome = self.workloads.polling(|| work(self));
        outcome.with_context(|| format!("in {name}"))
    }

    pub fn canary(&self) -> Result<()> {
        let [_, canary] = commands("moving.md", "Canary")?;
        self.change(&canary, &[0])
    }

    pub fn finish(&self) -> Result<()> {
        let [finish] = commands("moving.md", "Finish")?;
        self.change(&finish, &self.cluster.every_node())
    }

    /// Moves the first node back, which leaves Sluice on the nodes `moved`.
    pub fn undo(&self, moved: &[usize]) -> Result<()> {
        let [back] = commands("moving.md", "Undo")?;
        self.workloads.holding(|| {
            self.cluster.run(&back)?;
            // kube-proxy is ready before its first sync, and the cleanup only after it.
            self.cluster.await_pods(CLEANUPS, &[0])?;
            self.await_proxies(moved)
        })
    }

    pub fn uninstall(&self) -> Result<()> {
        let [uninstall] = commands("install.md", "Uninstall")?;
        self.change(&uninstall, &[])?;
        self.cluster.nodes.iter().try_for_each(is_clean)?;
        self.workloads.replace_backends()
    }

    /// Runs a script that leaves Sluice on the nodes `moved`. No open connection may fail.
    fn change(&self, script: &str, moved: &[usize]) -> Result<()> {
        self.workloads.holding(|| {
            self.cluster.run(script)?;
            self.await_proxies(moved)
        })
    }

    /// Waits until the nodes `moved` have Sluice alone, and all others kube-proxy alone.
    fn await_proxies(&self, moved: &[usize]) -> Result<()> {
        let (cluster, mut others) = (self.cluster, self.cluster.every_node());
        others.retain(|node| !moved.contains(node));
        cluster.await_pods(AGENTS, moved)?;
        cluster.await_pods(KUBE_PROXIES, &others)?;
        for &node in moved {
            self.await_log(node, AGENTS, "removed kube-proxy's rules")?;
        }
        // kube-proxy tries that port only when it syncs, so it must find it free.
        lab::eventually("the health-check NodePorts answer", || {
            self.workloads.have_healthy_nodes()
        })
    }

    pub fn await_log(&self, node: usize, selector: &str, text: &str) -> Result<()> {
        let pod = self.cluster.pod_on(node, selector);
        let logs = format!("kubectl logs {pod} --all-containers --ignore-errors 2>&1 || true");
        self.cluster.await_output(&logs, |log| log.contains(text))
    }

    fn rehearse(&self) -> Result<()> {
        let [label, read] = commands("moving.md", "Rehearse")?;
        let cluster = self.cluster;
        cluster.run(&format!("{UPGRADE} --set rehearse.duration=5s"))?;
        cluster.run(&label)?;
        cluster.run("kubectl label node node-1 proxy=rehearse")?;
        cluster.await_pods("app.kubernetes.io/component=rehearsal", &[0, 1])?;
        let verdicts = cluster.run(&read)?;
        println!("{verdicts}");
        ensure!(verdicts.contains("/preflight]") && verdicts.contains("/shadow]"));
        cluster.nodes.iter().try_for_each(is_clean)
    }

    fn debug_the_node(&self) -> Result<()> {
        let pod = "$(kubectl get pods --output=name | grep node-debugger)";
        self.cluster.run(
            "image=$(kubectl get daemonset/sluice --namespace=kube-system \
                 --output='jsonpath={.spec.template.spec.containers[0].image}')
             kubectl debug node/$NODE --profile=sysadmin --image=$image --image-pull-policy=Never \
                 -- sluice preflight",
        )?;
        (self.cluster)
            .await_output(&format!("kubectl get {pod}"), |it| it.contains("Completed"))?;
        let report = self
            .cluster
            .run(&format!("kubectl logs {pod}; kubectl delete {pod}"))?;
        println!("{report}");
        ensure!(report.contains("programs") && !report.contains("FAILURE"));
        is_clean(&self.cluster.nodes[0])
    }

    fn move_to_a_bad_image(&self) -> Result<()> {
        let cluster = self.cluster;
        cluster.run(&format!(
            "{UPGRADE} --set image.tag=missing
             kubectl label node $NODE --overwrite proxy=sluice"
        ))?;
        let agent = format!("kubectl get pod {}", cluster.pod_on(0, AGENTS));
        cluster.await_output(&agent, |table| table.contains("Image"))?;
        self.kube_proxy_goes_on()?;
        cluster.run(
            "kubectl label node $NODE proxy-
             helm rollback sluice --namespace=kube-system",
        )?;
        cluster.await_pods(AGENTS, &[])
    }

    fn fail_to_move(&self) -> Result<()> {
        self.cluster.run(
            "kubectl delete clusterrolebinding/sluice
             kubectl label node $NODE --overwrite proxy=sluice",
        )?;
        self.await_log(0, AGENTS, "forbidden")?;
        self.kube_proxy_goes_on()
    }

    fn kube_proxy_goes_on(&self) -> Result<()> {
        self.workloads.replace_backends()?;
        (self.cluster).await_pods(KUBE_PROXIES, &self.cluster.every_node())
    }

    fn return_slowly(&self) -> Result<()> {
        let [back] = commands("moving.md", "Undo")?;
        let (cluster, others) = (self.cluster, &self.cluster.every_node()[1..]);
        let set_image = |tag| {
            cluster.run(&format!(
                "kubectl set image daemonset/kube-proxy --namespace=kube-system \
                    kube-proxy=localhost/workloads:{tag}"
            ))
        };
        set_image("missing")?;
        self.workloads.holding(|| {
            cluster.run(&back)?;
            cluster.await_pods(AGENTS, others)?;
            self.await_log(0, CLEANUPS, "waiting for kube-proxy")
        })?;
        self.workloads.replace_backends()?;
        lab::eventually("health checks are answered meanwhile", || {
            self.workloads.have_healthy_nodes()
        })?;
        self.workloads.holding(|| {
            set_image("lab")?;
            self.await_proxies(others)?;
            cluster.await_pods(CLEANUPS, &[0])
        })?;
        is_clean(&cluster.nodes[0])?;
        self.workloads.replace_backends()
    }
}

fn start_kube_proxy(cluster: &Cluster, modes: &[&str]) -> Result<()> {
    let files = cluster.nodes.iter().zip(modes).map(|(node, mode)| {
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "mode": mode,
            "clusterCIDR": PODS.get(Family::V4).to_string(),
            // These two keep it from changing the machine.
            "conntrack": { "maxPerCore": 0 },
            "oomScoreAdj": 0,
        });
        (node.name.clone(), config.to_string().into())
    });
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": { "name": "kube-proxy", "namespace": "kube-system" },
        "data": files.collect::<Map<_, _>>(),
    });
    cluster.apply(&config_map.to_string())?;
    cluster.apply(include_str!("kube-proxy.yaml"))
}
