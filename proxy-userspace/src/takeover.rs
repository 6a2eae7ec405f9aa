//! Takes a node over from kube-proxy. Its flows are in conntrack, and simply go on.
//!
//! While kube-proxy runs, its rules come before Sluice's and win. Once it has stopped, the agent
//! removes them.

pub mod ipvs;
pub mod kube_proxy;
pub mod rules;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use proxy_common::net::L4Addr;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::bpf::maps::Maps;

/// Between two looks at the node: while kube-proxy is on it, while IPVS drains, and otherwise.
const BUSY_PAUSE: Duration = Duration::from_secs(1);
const DRAIN_PAUSE: Duration = Duration::from_secs(3);
const QUIET_PAUSE: Duration = Duration::from_secs(15);

pub struct Takeover {
    maps: Arc<Maps>,
    is_kube_proxy_running: Gauge,
    /// Whether this process has removed the rules, so that any it finds are new.
    has_evicted: bool,
    /// IPVS's virtual servers that still have connections.
    draining: BTreeSet<L4Addr>,
    /// The last warning, which is not repeated.
    complaint: String,
}

impl Takeover {
    pub fn new(maps: Arc<Maps>, registry: &mut Registry) -> Self {
        let is_kube_proxy_running = Gauge::default();
        registry.register(
            "sluice_kube_proxy_running",
            "1 while kube-proxy is seen to run on this node",
            is_kube_proxy_running.clone(),
        );
        Self {
            maps,
            is_kube_proxy_running,
            has_evicted: false,
            draining: BTreeSet::new(),
            complaint: String::new(),
        }
    }

    /// Sluice's own rules must be in place. Calls `evicted` whenever it has removed kube-proxy's.
    pub async fn run(mut self, evicted: impl Fn()) -> Result<()> {
        let start = Instant::now();
        loop {
            let pause = self.look(&evicted).unwrap_or_else(|error| {
                let is_news = self.complain(format!("removing kube-proxy's rules: {error:#}"));
                if is_news { BUSY_PAUSE } else { QUIET_PAUSE }
            });
            // On a new node, kube-proxy may start just after the agent, and be stopped at once.
            sleep(pause.min(BUSY_PAUSE.max(start.elapsed() / 20))).await;
        }
    }

    /// Returns the time until the next look.
    fn look(&mut self, evicted: &impl Fn()) -> Result<Duration> {
        let found = rules::find()?.join(", ");
        let ipvs_device = ipvs::device();
        if found.is_empty() && ipvs_device.is_none() {
            self.is_kube_proxy_running.set(0);
            return Ok(QUIET_PAUSE);
        }
        // It would only put its rules back.
        if let Some(kube_proxy) = kube_proxy::find() {
            self.is_kube_proxy_running.set(1);
            self.complain(format!(
                "{kube_proxy}: stop it. Until then its rules stay, and win new flows"
            ));
            return Ok(BUSY_PAUSE);
        }
        if let Some(device) = ipvs_device.filter(|_| found.is_empty()) {
            self.is_kube_proxy_running.set(0);
            return self.drain(device, evicted).map(|()| DRAIN_PAUSE);
        }
        self.is_kube_proxy_running.set(self.has_evicted.into());
        if self.has_evicted {
            self.complain("kube-proxy's rules have come back, so it is running: stop it".into());
        }
        ipvs_device.map_or(Ok(()), ipvs::routes::replace_addresses)?;
        rules::remove()?;
        info!("removed kube-proxy's rules: {found}");
        self.has_evicted = true;
        evicted();
        // The datagrams that IPVS has just passed on get a moment for their answers.
        Ok(ipvs_device.map_or(QUIET_PAUSE, |_| BUSY_PAUSE))
    }

    fn drain(&mut self, device: u32, evicted: &impl Fn()) -> Result<()> {
        let busy = ipvs::drain(&self.maps, device, &self.draining)?;
        if self.draining.is_empty() {
            // Its UDP flows have entries in conntrack that translate nothing.
            evicted();
        }
        if busy.is_empty() {
            info!(
                "IPVS has drained: removed its virtual servers and {}",
                ipvs::DEVICE
            );
        } else if busy.len() != self.draining.len() {
            info!(
                "IPVS is draining: {} virtual servers have connections",
                busy.len()
            );
        }
        self.draining = busy;
        Ok(())
    }

    /// Returns whether that is news.
    fn complain(&mut self, complaint: String) -> bool {
        let is_news = self.complaint != complaint;
        if is_news {
            warn!("{complaint}");
            self.complaint = complaint;
        }
        is_news
    }
}
