//! Deletes conntrack's stale UDP entries, after the first sync and after each change to a UDP port.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use proxy_common::net::{Address, Family, L4Addr, Protocol};
use tokio::{sync::mpsc, time::sleep};
use tracing::{debug, warn};

use super::{Metrics, attempts, deleted, view::View};
use crate::{
    bpf::{lookup::HAS_NODE_PORTS, maps::Maps},
    linux::conntrack::{self, Conntrack, Entry},
    model::route::RouteChange,
};

/// After a sweep it rests twice as long, up to this. Changes pile up meanwhile.
const LONGEST_REST: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_mins(5);

pub enum News {
    /// The nftables table has these UDP routes now, and NodePorts on these addresses.
    Synced(Vec<RouteChange>, HashSet<Address>),
    /// Packets have passed other rules than the table's, or none.
    Disturbed,
}

pub struct Sweeper {
    maps: Arc<Maps>,
    metrics: Metrics,
    view: View,
    has_synced: bool,
}

impl Sweeper {
    /// Must come before the first sync, to know what was deleted while no agent ran.
    pub fn new(maps: Arc<Maps>, metrics: Metrics) -> Result<Self> {
        let (mut frontends, mut addresses) =
            (deleted::all().collect::<HashSet<_>>(), HashSet::new());
        if !maps.are_new() {
            maps.frontends.scan(|socket, _| {
                frontends.extend((socket.protocol == Protocol::UDP).then_some(*socket));
                Ok(())
            })?;
            maps.addresses.scan(|address, role| {
                addresses.extend(role.intersects(HAS_NODE_PORTS).then_some(*address));
                Ok(())
            })?;
        }
        Ok(Self {
            maps,
            metrics,
            view: View::after(frontends, addresses),
            has_synced: false,
        })
    }

    pub async fn run(mut self, mut news: mpsc::UnboundedReceiver<News>) -> Result<()> {
        let mut retry = None;
        loop {
            if retry.is_none() {
                // If all senders have ended, one of them has an error to end the agent with.
                match news.recv().await {
                    Some(first) => self.hear(first),
                    None => std::future::pending().await,
                }
            }
            while let Ok(next) = news.try_recv() {
                self.hear(next);
            }
            let start = Instant::now();
            if let Err(error) = self.sweep() {
                let pause = retry.map_or(FIRST_RETRY, |last| LAST_RETRY.min(2 * last));
                self.metrics.failures.inc();
                warn!("sweeping conntrack: {error:#}; trying again in {pause:?}");
                retry = Some(pause);
                sleep(pause).await;
            } else {
                retry = None;
                sleep(LONGEST_REST.min(2 * start.elapsed())).await;
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Synced(routes, addresses) => {
                self.view.change(&routes, addresses);
                self.has_synced = true;
            }
            News::Disturbed => self.view.suspect_all(),
        }
    }

    fn sweep(&mut self) -> Result<()> {
        if !self.has_synced {
            return Ok(());
        }
        for family in [Family::V4, Family::V6] {
            let dumps = self.view.dumps(family);
            if dumps.is_empty() {
                continue;
            }
            let (start, mut sweep) = (Instant::now(), Sweep::begin(&self.maps)?);
            let mut spared = None;
            let dumped = dumps.into_iter().try_for_each(|suspect| {
                conntrack::each_udp(family, suspect, |entry| {
                    if self.view.is_stale(entry) {
                        sweep.delete(entry)
                    } else {
                        spared = Some(entry.reply.from());
                        Ok(())
                    }
                })
            });
            // A dump that broke off counts as far as it got.
            let flushed = sweep.table.flush();
            let (took, deleted) = (start.elapsed(), sweep.table.deleted());
            if deleted > 0 {
                // The fast path would go on repeating what those entries did.
                self.maps
                    .new_service_epoch()
                    .context("telling the programs")?;
            }
            self.metrics.record(family, took, deleted);
            debug!("deleted {deleted} stale UDP entries in {took:?}");
            dumped.and(flushed)?;
            if let Some(backend) = spared
                && family == Family::V6
                && self.view.filters_by_ipv6_address.is_none()
            {
                self.view.filters_by_ipv6_address = conntrack::filters_by_ipv6_address(backend)?;
            }
        }
        if self.view.suspects_all() {
            attempts::sweep(&self.maps)?;
        }
        self.view.gone().try_for_each(deleted::forget)?;
        self.view.mark_swept();
        Ok(())
    }
}

/// A later sync may have brought a backend that the view lacks, so the maps have the last word.
struct Sweep<'a> {
    maps: &'a Maps,
    table: Conntrack,
    /// What the maps have lately said of a frontend and a backend.
    answers: HashMap<(L4Addr, L4Addr), bool>,
    asked_at: Instant,
}

impl<'a> Sweep<'a> {
    const ANSWERS_LAST: Duration = Duration::from_millis(1);

    fn begin(maps: &'a Maps) -> Result<Self> {
        Ok(Self {
            maps,
            table: Conntrack::open()?,
            answers: HashMap::new(),
            asked_at: Instant::now(),
        })
    }

    fn delete(&mut self, entry: &Entry) -> Result<()> {
        if self.keeps_flow(entry.original.to(), entry.reply.from())? {
            Ok(())
        } else {
            self.table.delete(entry)
        }
    }

    fn keeps_flow(&mut self, destination: L4Addr, backend: L4Addr) -> Result<bool> {
        if self.asked_at.elapsed() > Self::ANSWERS_LAST {
            self.asked_at = Instant::now();
            self.answers.clear();
        }
        if let Some(&answer) = self.answers.get(&(destination, backend)) {
            return Ok(answer);
        }
        let answer = self.maps.keeps_flow(&destination, &backend)?;
        self.answers.insert((destination, backend), answer);
        Ok(answer)
    }
}
