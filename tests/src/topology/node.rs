//! A node: a machine that forwards for its pods and runs a proxy.

use std::{
    ops::Deref,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::FORWARDING;
use crate::{
    Agent, Family, Machine, Network, Pod, Proxy, Router,
    address::{self, Subnet, pod_subnet},
    kube::store::Store,
    sluice_binary,
};

/// The device by which a machine reaches its gateway.
pub const UPLINK: &str = "eth0";

/// The host number of a node's first pod.
const WITNESS: u16 = 2;
const PODS_PER_NODE: u16 = 250;

pub struct Node {
    pub agent: Agent,
    machine: Arc<Machine>,
    network: Network,
    pods: Subnet,
    pods_made: AtomicU16,
}

impl Node {
    /// Builds node `index` of as many as there are `proxies`. Its agent is not started.
    pub(crate) fn new(
        index: u8,
        proxies: &[Proxy],
        network: Network,
        router: &Router,
        store: &Store,
    ) -> Result<Self> {
        let machine = Arc::new(Machine::new(
            &address::node_name(index),
            address::of_node(index),
        )?);
        machine.sysctl(FORWARDING)?;
        machine.sysctl(&[("net/ipv4/conf/all/rp_filter", "1")])?;
        router.join_lan(&machine)?;
        network.install(&machine, index, proxies.len().try_into()?)?;

        let proxy = proxies[usize::from(index)];
        if matches!(proxy, Proxy::Sluice { xdp: true, .. }) {
            router.accept_xdp_from(&machine)?;
        }
        let node = Self {
            agent: Agent::new(proxy, Arc::clone(&machine), store)?,
            machine,
            network,
            pods: pod_subnet(index),
            pods_made: AtomicU16::new(0),
        };
        store.apply(&node.object())?;
        Ok(node)
    }

    /// Makes a pod, and returns as soon as a CNI plugin would, whatever the proxy has noticed.
    pub fn plug_pod(&self, name: &str) -> Result<Pod> {
        // Addresses go round, so that a new pod meets no flow of the last one.
        let turn = self.pods_made.fetch_add(1, Ordering::Relaxed) % PODS_PER_NODE;
        self.plug_pod_at(name, WITNESS + 1 + turn)
    }

    /// Makes the pod that lives as long as the node, and from which the lab checks its proxy.
    pub(crate) fn plug_witness(&self) -> Result<Pod> {
        self.plug_pod_at(&format!("witness-on-{}", self.name()), WITNESS)
    }

    fn plug_pod_at(&self, name: &str, host: u16) -> Result<Pod> {
        let machine = Machine::new(name, self.pods.host(host))?;
        let link = format!("veth{host}");
        Pod::plug(
            machine,
            Arc::clone(&self.machine),
            self.network,
            self.pods,
            link,
        )
    }

    /// Runs `sluice ARGS` on this node, and returns what it printed.
    pub fn sluice(&self, args: &str) -> Result<String> {
        self.output(
            Command::new(sluice_binary()?).args(args.split_whitespace()),
            "",
        )
    }

    /// Runs `sluice ARGS -o json` on this node.
    pub fn sluice_json(&self, args: &str) -> Result<Value> {
        let output = self.sluice(&format!("{args} -o json"))?;
        serde_json::from_str(&output).with_context(|| format!("`sluice {args}` printed {output}"))
    }

    /// One of the counters in `sluice status`.
    pub fn counter(&self, name: &str) -> Result<u64> {
        let status = self.sluice_json("status")?;
        let mut counters = status["counters"].as_array().into_iter().flatten();
        let counter = counters.find(|counter| counter["name"] == name);
        counter
            .and_then(|counter| counter["count"].as_u64())
            .with_context(|| format!("no counter {name}"))
    }

    /// The Node object.
    pub fn object(&self) -> Value {
        let cidrs = Family::BOTH.map(|family| self.pods.get(family).to_string());
        let addresses = Family::BOTH
            .map(|family| json!({ "type": "InternalIP", "address": self.address(family) }));
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": { "name": self.name() },
            "spec": { "podCIDR": cidrs[0], "podCIDRs": cidrs },
            "status": { "addresses": addresses },
        })
    }
}

impl Deref for Node {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
