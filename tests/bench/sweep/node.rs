//! A node whose conntrack table an earlier proxy has filled.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{Cluster, Family, Frontend, Network, Node, Pod, Proxy, Service, Source, TARGET_PORT};

/// Entries that come and go on their own, such as those of the API's connections.
const NOISE: u32 = 50;
const LIMIT: Duration = Duration::from_mins(2);
/// Ports whose datagrams nobody answers, or refuses. Each Service has its own, or their flows
/// would share the clients' ports.
const SINK_PORTS: [u16; 2] = [TARGET_PORT + 1000, TARGET_PORT + 1001];

pub struct Rig {
    pub cluster: Cluster,
    pub family: Family,
    /// One whose entries are to go stale, and one whose entries stay valid.
    services: [Service; 2],
    pub old: Pod,
    pub new: Pod,
    _sinks: Vec<UdpSocket>,
}

impl Rig {
    pub fn new(proxy: Proxy, family: Family) -> Result<Self> {
        let cluster = Cluster::new(Network::Routed, &[proxy], Source::ApiServer)?;
        let (old, new) = (cluster.add_pod("old", 0)?, cluster.add_pod("new", 0)?);
        let timeout = ("net/netfilter/nf_conntrack_udp_timeout", "900");
        cluster.node(0).sysctl(&[timeout])?;
        // With no masquerade, one backend can have any number of flows.
        let service = |name| {
            Service::new(name, family)
                .exposed()
                .with("externalTrafficPolicy", "Local")
        };
        Ok(Self {
            _sinks: old.enter(|| {
                SINK_PORTS
                    .iter()
                    .map(|&port| Ok(UdpSocket::bind((family.unspecified(), port))?))
                    .collect()
            })?,
            services: ["stale", "valid"].map(service),
            cluster,
            family,
            old,
            new,
        })
    }

    pub fn node(&self) -> &Node {
        self.cluster.node(0)
    }

    pub fn frontend(&self, service: usize) -> SocketAddr {
        self.services[service].at(Frontend::LoadBalancer)
    }

    pub fn lead_to(&self, service: usize, backends: &[&Pod]) -> Result<()> {
        let backends: Vec<_> = backends.iter().map(|pod| &***pod).collect();
        let mut slice = (self.services[service].clone().backends(&backends)).slice(self.family);
        slice["ports"][1]["port"] = SINK_PORTS[service].into();
        self.cluster.apply_object(&slice)
    }

    /// Takes the proxy off the node, and makes so many entries for each Service, all of which lead
    /// to the old backend.
    pub fn fill(&self, each: u32) -> Result<()> {
        let node = self.node();
        if node.agent.pid().is_ok() {
            node.agent.stop()?;
        }
        node.run("conntrack -F")?;
        node.sluice("cleanup")?;
        for (index, service) in self.services.iter().enumerate() {
            self.lead_to(index, &[&self.old])?;
            self.cluster.apply_object(&service.object())?;
            let to = self.frontend(index);
            let backend = SocketAddr::new(self.old.address(self.family), SINK_PORTS[index]);
            let rule = format!(
                "PREROUTING -t nat -p udp -d {} -j DNAT --to {backend}",
                to.ip()
            );
            node.run(&format!("{} -I {rule}", self.family.iptables()))?;
            self.cluster.send_crowd(to, each)?;
            node.run(&format!("{} -D {rule}", self.family.iptables()))?;
        }
        let made = self.entries()?;
        ensure!(made + NOISE >= 2 * each, "conntrack took only {made}");
        Ok(())
    }

    /// The time from the start of `cause` until half of the entries have gone.
    pub fn time_sweep(&self, each: u32, cause: impl FnOnce() -> Result<()> + Send) -> Result<f64> {
        let count = |service| {
            let list = format!("conntrack -L -d {}", self.frontend(service).ip());
            anyhow::Ok(self.node().run(&list)?.lines().count())
        };
        // The fill loses a datagram now and then.
        let valid = count(1)?;
        let start = Instant::now();
        let took = thread::scope(|scope| {
            let cause = scope.spawn(cause);
            while self.entries()? > each + NOISE {
                ensure!(start.elapsed() < LIMIT, "no sweep within {LIMIT:?}");
                thread::sleep(Duration::from_millis(2));
            }
            let took = start.elapsed();
            cause.join().expect("it never panics").map(|()| took)
        })?;
        lab::eventually("exactly the stale entries have gone", || {
            let left = [count(0)?, count(1)?];
            let is_right = left == [0, valid];
            ensure!(is_right, "{left:?} are left");
            Ok(())
        })?;
        Ok(took.as_secs_f64())
    }

    pub fn entries(&self) -> Result<u32> {
        let read = || {
            Ok(fs::read_to_string(
                "/proc/sys/net/netfilter/nf_conntrack_count",
            )?)
        };
        Ok(self.node().enter(read)?.trim().parse()?)
    }

    /// Returns what `work` does, and by how many MiB the agent's memory rose meanwhile.
    pub fn with_memory<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let process = format!("/proc/{}", self.node().agent.pid()?);
        let peak = || {
            let status = fs::read_to_string(format!("{process}/status"))?;
            let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            let peak = peak.context("no VmHWM")?.trim_end_matches("kB");
            anyhow::Ok(peak.trim().parse::<f64>()? / 1024.0)
        };
        fs::write(format!("{process}/clear_refs"), "5")?;
        let (before, outcome) = (peak()?, work()?);
        Ok((outcome, (peak()? - before).max(0.0)))
    }

    /// The value of one series of the agent's.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let (_, text) = self.node().agent.get(10249, "/metrics")?;
        let value = text.lines().find_map(|line| line.strip_prefix(series));
        Ok(value
            .with_context(|| format!("no {series}"))?
            .trim()
            .parse()?)
    }
}
