//! Lets the programs open flows by themselves: renews their lease, and rebuilds the tuple filter
//! from dumps of conntrack.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    node::{Attachment, FastPath},
    observe::Lease,
};

use super::export;
use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{self, Conntrack, Stage},
};

/// How often the lease is renewed, and new devices are looked for.
const TICK: Duration = Duration::from_millis(250);
/// A tuple that conntrack has let go of stays barred to the programs until the next dump but one.
const PERIOD: Duration = Duration::from_secs(10);
/// However many devices come, dumps take no more than a twentieth of a CPU.
const REST_PER_DUMP: u32 = 20;

pub struct Survey {
    /// If it opens no flows, only those that an earlier agent has let the programs open are seen to.
    level: FastPath,
    devices: BTreeSet<u32>,
    /// The epoch of routes and devices, and when it was first seen.
    routes: (u32, Instant),
    ticked_at: Option<Instant>,
    swept_at: Option<Instant>,
    /// When the last dump ended, and how long it took.
    last: Option<(Instant, Duration)>,
}

impl Survey {
    pub fn new(level: FastPath) -> Self {
        Self {
            level,
            devices: BTreeSet::new(),
            routes: (0, Instant::now()),
            ticked_at: None,
            swept_at: None,
            last: None,
        }
    }

    pub fn next_tick(&self) -> Instant {
        let pause = if self.level.opens_flows() {
            TICK
        } else {
            PERIOD
        };
        self.ticked_at
            .map_or_else(Instant::now, |last| last + pause)
    }

    pub fn tick(&mut self, maps: &Maps, conntrack: &mut Conntrack) -> Result<()> {
        if self.ticked_at.is_some() && Instant::now() < self.next_tick() {
            return Ok(());
        }
        self.ticked_at = Some(Instant::now());
        if self.level.opens_flows() {
            self.dump_if_due(maps)?;
            let lease = Lease {
                renewed_at: bpf::now()?,
            };
            maps.change_settings(|settings| settings.lease = lease)?;
        }
        // A verdict lasts a second, and then conntrack must judge UDP that is still unanswered.
        let pause = if self.level == FastPath::POLICY {
            Duration::from_secs(1)
        } else {
            PERIOD
        };
        if self.swept_at.is_none_or(|last| last.elapsed() >= pause) {
            self.swept_at = self.ticked_at;
            self.export_idle(maps, conntrack)?;
        }
        Ok(())
    }

    fn dump_if_due(&mut self, maps: &Maps) -> Result<()> {
        let (epoch, last) = (maps.settings()?.epochs.routes, self.last);
        if epoch != self.routes.0 {
            self.routes = (epoch, Instant::now());
        }
        let is_due = last.is_none_or(|(ended, _)| ended.elapsed() >= PERIOD);
        let has_rested = last.is_none_or(|(ended, took)| ended.elapsed() >= took * REST_PER_DUMP);
        // A new device begins an epoch, so an idle node need not read them all the time.
        if !has_rested || !is_due && self.routes.1.elapsed() >= PERIOD {
            return Ok(());
        }
        let attachments: BTreeMap<u32, Attachment> = maps.attachments.entries()?;
        let covered = attachments
            .into_iter()
            .filter(|(_, it)| !it.hooks.is_empty());
        let covered: BTreeSet<_> = covered.map(|(device, _)| device).collect();
        if is_due || !covered.is_subset(&self.devices) {
            self.dump(maps, covered)?;
        }
        Ok(())
    }

    /// `covered` had their programs before the dump, so each of their flows is in it or in the filter.
    fn dump(&mut self, maps: &Maps, covered: BTreeSet<u32>) -> Result<()> {
        let start = Instant::now();
        conntrack::each_entry(|entry| {
            // A client may reuse a closed connection's port, but a masquerade must not pick it.
            if entry.stage != Stage::Closed || self.level == FastPath::ALL {
                maps.ct_filter.insert(&entry.original);
                maps.ct_filter.insert(&entry.reply);
            }
            Ok(())
        })?;
        // Only now, so that a dump that fails lets no tuple lapse.
        maps.ct_filter.age();

        let surveyed: BTreeMap<u32, u8> = maps.surveyed.entries()?;
        for device in surveyed.keys().filter(|device| !covered.contains(device)) {
            maps.surveyed.remove(device)?;
        }
        for device in covered
            .iter()
            .filter(|device| !surveyed.contains_key(device))
        {
            maps.surveyed.put(device, 1)?;
        }
        (self.devices, self.last) = (covered, Some((Instant::now(), start.elapsed())));
        Ok(())
    }

    /// Those that no packet has asked for.
    fn export_idle(&self, maps: &Maps, conntrack: &mut Conntrack) -> Result<()> {
        let (now, mut keys) = (bpf::now()?, Vec::new());
        maps.flows.scan_kept(|key, flow| {
            keys.extend(flow.is_due_for_export(key, now, self.level).then_some(*key));
            Ok(())
        })?;
        keys.chunks(super::BATCH)
            .try_for_each(|keys| export::export(maps, conntrack, keys))
    }
}
