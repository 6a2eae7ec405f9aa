//! The metrics of each Service, which are counted only under `--service-metrics`.
//!
//! The programs count what skips netfilter, for as long as they are asked to. A separate nftables
//! table counts the rest.

mod connects;
mod kernel_path;
mod ledger;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::time::ClockId;
use prometheus_client::registry::Registry;
use proxy_common::{
    net::{L4Addr, Protocol},
    observe::{Lease, ServiceStats},
    service::{ServiceId, ServiceName},
};
use tokio::time::sleep;
use tracing::warn;

use self::{
    connects::Connects,
    kernel_path::KernelPath,
    ledger::{Figure, Ledger},
};
use super::process::cpu_time;
use crate::{
    agent::{Parts, on_thread},
    bpf::{self, maps::Maps, table::Table},
    linux::nflog::Log,
    nat,
};

/// Between two renewals of the lease, and two looks at the stopped packets.
const TICK: Duration = Duration::from_millis(250);
/// Between two readings. A lost SYN is sent again after a second, and has time to be answered.
const SHORTEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A reading walks conntrack, so a rest is this many times as long.
const REST_PER_READING: u32 = 20;
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// What has been counted since the last reading.
type Gains<K> = HashMap<(K, Figure), u64>;

pub fn start(
    most_services: usize,
    maps: &Arc<Maps>,
    registry: &mut Registry,
    parts: &mut Parts,
) -> Result<()> {
    if most_services > 0 {
        let (maps, ledger) = (maps.clone(), Ledger::register(registry, most_services));
        parts.spawn(on_thread("service-metrics", || run(maps, ledger))?);
    }
    Ok(())
}

/// It never ends, since no failure to count is worth the agent.
async fn run(maps: Arc<Maps>, mut ledger: Ledger) -> Result<()> {
    loop {
        if let Err(error) = count(&maps, &mut ledger).await {
            warn!("counting for --service-metrics: {error:#}");
        }
        sleep(RETRY_AFTER).await;
    }
}

async fn count(maps: &Maps, ledger: &mut Ledger) -> Result<()> {
    let leases: Table<u32, Lease> = Table::open("listeners")?;
    let ask_programs = || {
        leases.put(
            &Lease::TOP,
            Lease {
                renewed_at: bpf::now()?,
            },
        )
    };
    let (mut tallies, mut connects) = (Tallies::open()?, Connects::start(maps)?);
    let mut stopped = Log::bind(nat::METRICS_LOG_GROUP)?;
    ask_programs()?;
    let mut kernel_path = KernelPath::start()?;
    let mut rest = SHORTEST_REST;
    loop {
        let (mut by_frontend, since) = (Gains::<L4Addr>::new(), Instant::now());
        while since.elapsed() < rest {
            sleep(TICK).await;
            ask_programs()?;
            for (_, tuple) in stopped.take()? {
                if tuple.protocol == Protocol::TCP {
                    *by_frontend
                        .entry((tuple.to(), Figure::Rejected))
                        .or_default() += 1;
                }
            }
        }

        let before = cpu_time(ClockId::CLOCK_THREAD_CPUTIME_ID)?;
        kernel_path.add_gains(&mut by_frontend);
        connects.add_gains(maps, &mut by_frontend)?;
        let mut gains = tallies.gains()?;
        for ((socket, figure), gain) in by_frontend {
            // Others make DNAT too, as for a hostPort.
            if let Some(frontend) = maps.frontend(&socket)? {
                *gains.entry((frontend.service, figure)).or_default() += gain;
            }
        }
        ledger.enter(&names(maps)?, &gains, Instant::now());
        let took = cpu_time(ClockId::CLOCK_THREAD_CPUTIME_ID)?.saturating_sub(before);
        rest = (took * REST_PER_READING).clamp(SHORTEST_REST, LONGEST_REST);
    }
}

fn names(maps: &Maps) -> Result<BTreeMap<ServiceId, String>> {
    let ports: Vec<(ServiceId, ServiceName)> = maps.service_names.entries()?;
    let named = |(id, port): (_, ServiceName)| {
        (
            id,
            format!("{}/{}", port.namespace.as_str(), port.name.as_str()),
        )
    };
    Ok(ports.into_iter().map(named).collect())
}

/// A count that has fallen has started anew.
fn gain(before: Option<&u64>, now: u64) -> u64 {
    now.checked_sub(*before.unwrap_or(&0)).unwrap_or(now)
}

/// What the programs count.
struct Tallies {
    map: Table<ServiceId, ServiceStats>,
    counts: Gains<ServiceId>,
}

impl Tallies {
    fn open() -> Result<Self> {
        let mut tallies = Self {
            map: Table::open("tallies")?,
            counts: Gains::new(),
        };
        tallies.gains()?;
        Ok(tallies)
    }

    fn gains(&mut self) -> Result<Gains<ServiceId>> {
        let mut counts = Gains::new();
        for (id, stats) in self.map.entries::<Vec<_>>()? {
            counts.extend([
                ((id, Figure::FastFlows), stats.flows),
                ((id, Figure::FastPackets), stats.packets),
                ((id, Figure::FastBytes), stats.bytes),
            ]);
        }
        let gains = (counts.iter())
            .map(|(key, &now)| (*key, gain(self.counts.get(key), now)))
            .collect();
        self.counts = counts;
        Ok(gains)
    }
}
