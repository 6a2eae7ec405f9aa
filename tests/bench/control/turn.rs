//! One contender's turn: a start, a few changes, and what they cost.

use std::{net::Ipv4Addr, thread, time::Duration};

use anyhow::{Context as _, Result};
use lab::{Cluster, Family, Pod, Service};
use serde_json::{Value, json};

use crate::{
    contender::Contender,
    probe::{self, Backend},
    usage,
};

/// An even number, so that each turn starts with the same backend.
const CHANGES: usize = 4;
pub const FLOWS: u16 = 20_000;

/// Times are in milliseconds, and sizes in MiB.
pub struct Turn {
    pub start: f64,
    pub changes: Vec<f64>,
    pub memory: f64,
    pub kernel_memory: f64,
    pub maps_memory: Option<f64>,
    pub flows_memory: f64,
    /// In percent of a core.
    pub idle_cpu: Option<f64>,
}

pub struct Stage<'a> {
    cluster: &'a Cluster,
    client: Pod,
    backends: [Backend; 2],
    service: Service,
    idle: Duration,
}

impl<'a> Stage<'a> {
    pub fn new(cluster: &'a Cluster, idle: Duration) -> Result<Self> {
        let backend = |name| Backend::new(cluster.add_pod(name, 0)?);
        let stage = Self {
            cluster,
            client: cluster.add_pod("client", 0)?,
            backends: [backend("first")?, backend("second")?],
            service: Service::new("probed", Family::V4),
            idle,
        };
        cluster.apply_object(&stage.service.object())?;
        cluster.apply_object(&stage.slice_with(&stage.backends[0]))?;
        Ok(stage)
    }

    pub fn take_turn(&self, contender: Contender) -> Result<Turn> {
        let (node, first) = (self.cluster.node(0), &self.backends[0]);
        let bare = usage::settled_kernel_memory()?;
        let mut command = contender.command(node)?;
        let start = self.time(first, || node.agent.start_as(&mut command))?;
        let pid = node.agent.pid()?;
        usage::await_rest(pid)?;
        let kernel_memory = usage::settled_kernel_memory()? - bare;
        let maps_memory = (contender == Contender::Sluice).then(|| usage::maps_memory(node));

        let mut changes = Vec::new();
        for backend in self.backends.iter().cycle().skip(1).take(CHANGES) {
            let slice = self.slice_with(backend);
            changes.push(self.time(backend, || self.cluster.apply_object(&slice))?);
            usage::await_rest(pid)?;
        }
        let before = usage::cpu_time(pid)?;
        thread::sleep(self.idle);
        let idle_cpu = usage::cpu_time(pid)?
            .saturating_sub(before)
            .div_duration_f64(self.idle);
        let memory = usage::peak_memory(pid)?;

        node.agent.kill()?;
        let before = usage::settled_kernel_memory()?;
        probe::open_flows(&self.client, self.service.cluster_ip(), first, FLOWS)?;
        let flows_memory = usage::settled_kernel_memory()? - before;
        self.clear(contender)?;
        Ok(Turn {
            start,
            changes,
            memory,
            kernel_memory,
            maps_memory: maps_memory.transpose()?,
            flows_memory,
            idle_cpu: (!self.idle.is_zero()).then_some(idle_cpu * 100.0),
        })
    }

    /// The mean of Sluice's own measure, in the worst case: every backend's place changes.
    pub fn change_one_of_5000(&self) -> Result<Duration> {
        const ROUNDS: u32 = 10;
        let (node, large) = (self.cluster.node(0), Service::new("large", Family::V4));
        let apply_slice = |n: u32, endpoints: std::ops::Range<u32>| {
            let mut slice = large.slice(Family::V4);
            let endpoint =
                |e| json!({ "addresses": [Ipv4Addr::from_bits(0x6460_0000 + n * 256 + e)] });
            slice["metadata"]["name"] = format!("large-{n}").into();
            slice["ports"] = json!([slice["ports"][0]]);
            slice["endpoints"] = endpoints.map(endpoint).collect();
            self.cluster.apply_object(&slice)
        };
        self.cluster.apply_object(&large.object())?;
        (0..50).try_for_each(|n| apply_slice(n, 1..101))?;
        node.agent.start_as(&mut Contender::Sluice.command(node)?)?;
        let spent = || {
            const SERIES: &str =
                r#"kubeproxy_sync_partial_proxy_rules_duration_seconds_sum{ip_family="IPv4"} "#;
            let (_, text) = node.agent.get(10249, "/metrics")?;
            let seconds = text.lines().find_map(|line| line.strip_prefix(SERIES));
            anyhow::Ok(Duration::from_secs_f64(seconds.context(SERIES)?.parse()?))
        };
        let before = spent()?;
        for round in 0..ROUNDS {
            apply_slice(0, 2 - round % 2..101)?;
            usage::await_rest(node.agent.pid()?)?;
        }
        let took = spent()?.saturating_sub(before) / ROUNDS;
        node.agent.kill()?;
        self.clear(Contender::Sluice).map(|()| took)
    }

    fn clear(&self, contender: Contender) -> Result<()> {
        let node = self.cluster.node(0);
        contender.clear(node)?;
        node.run("conntrack -F").map(drop)
    }

    fn time(&self, backend: &Backend, cause: impl FnOnce() -> Result<()>) -> Result<f64> {
        let took = probe::time(&self.client, self.service.cluster_ip(), backend, cause)?;
        Ok(took.as_secs_f64() * 1000.0)
    }

    fn slice_with(&self, backend: &Backend) -> Value {
        let mut slice = self
            .service
            .clone()
            .backends(&[&backend.pod])
            .slice(Family::V4);
        for port in slice["ports"].as_array_mut().into_iter().flatten() {
            port["port"] = probe::PORT.into();
        }
        slice
    }
}
