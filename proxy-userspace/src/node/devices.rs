//! Follows the node's devices, and keeps the programs attached to them.
//!
//! This has a thread to itself: a new pod's device must not wait for a sync of Services.

pub mod attach;
mod audit;
mod bridges;
mod foreign;
mod placement;
pub mod repairs;
pub mod survey;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc::RTNLGRP_TC;
use proxy_common::{
    node::{Attachment, Device, DeviceRole, Hooks},
    service::Text,
};
use tokio::{
    sync::watch,
    time::{MissedTickBehavior, interval},
};
use tracing::{debug, info, warn};

use self::{
    attach::Attacher,
    foreign::{Guard, HookScan},
    placement::Placement,
    repairs::Repairs,
};
use crate::{
    bpf::{maps::Maps, programs::Programs},
    linux::{
        classic::Classic,
        links::{self, Network, Watcher},
        netdev,
        netlink::Subscription,
    },
    model::node::PodDetection,
};

const RETRY: Duration = Duration::from_secs(1);
/// Nothing announces a change to a TCX hook, a pin or a map.
const AUDIT: Duration = Duration::from_secs(2);
const OVERTAKEN: &str = "another program runs before Sluice's, and may keep packets from it";

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub xdp: Vec<String>,
    /// Without it, XDP has nothing to do.
    pub has_fast_path: bool,
    pub prefer_clsact: bool,
    pub pod_detection: PodDetection,
}

pub struct Devices {
    options: Options,
    maps: Arc<Maps>,
    attacher: Attacher,
    repairs: Repairs,
    scan: HookScan,
    guards: BTreeMap<u32, Guard>,
    written: BTreeMap<u32, Device>,
    attached: BTreeMap<u32, Placed>,
    /// The devices that the maps have no room for.
    left_out: BTreeSet<u32>,
}

/// What this process has attached to a device.
struct Placed {
    name: String,
    placement: Placement,
    hooks: Hooks,
    problem: String,
    /// How often it has had to get back to the front.
    moves: u8,
    is_overtaken: bool,
}

/// The node's addresses, as an agent would see them now.
pub fn local_addresses() -> Result<BTreeSet<IpAddr>> {
    Ok(Watcher::start()?.network.local_addresses())
}

impl Devices {
    pub fn adopt(
        options: Options,
        programs: Programs,
        maps: Arc<Maps>,
        repairs: Repairs,
    ) -> Result<Self> {
        let written: BTreeMap<u32, Device> = maps.devices.entries()?;
        // The last agent's findings stand until the first scan.
        let mut guards = BTreeMap::new();
        for (&index, device) in &written {
            let role = device.role & (DeviceRole::GUARDED_IN | DeviceRole::GUARDED_OUT);
            let status = maps.attachments.get(&index)?;
            let reason = status.map_or_else(String::new, |it| it.guard.as_str().to_owned());
            guards.insert(index, Guard { role, reason });
        }
        Ok(Self {
            attacher: Attacher::new(programs, options.prefer_clsact),
            scan: HookScan::default(),
            attached: BTreeMap::new(),
            left_out: BTreeSet::new(),
            options,
            maps,
            repairs,
            guards,
            written,
        })
    }

    /// Publishes the node's `addresses` at once. The first attachments wait for `ready`, and `covered`
    /// gets its outcome once every device has been seen to.
    pub async fn follow<T>(
        mut self,
        addresses: watch::Sender<BTreeSet<IpAddr>>,
        ready: impl Future<Output = Result<T>>,
        covered: impl FnOnce(T) -> Result<()>,
    ) -> Result<()> {
        let mut watcher = Watcher::start()?;
        addresses.send_replace(watcher.network.local_addresses());
        for name in &self.options.xdp {
            if !watcher
                .network
                .links
                .values()
                .any(|link| link.name == *name)
            {
                warn!("--xdp: there is no device {name:?} yet");
            }
        }
        let (mut classic, classic_events) = (
            Classic::open()?,
            Subscription::new(NETLINK_ROUTE, RTNLGRP_TC)?,
        );
        bridges::publish(&watcher.network, &self.maps)?;
        let mut covered = Some((covered, ready.await?));
        self.maps.publish()?;
        self.attacher.programs.verify()?;
        let mut audits = interval(AUDIT);
        audits.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut is_complete, mut is_audit_due, mut has_tc_news) = (false, false, false);
        loop {
            let (news, network) = (watcher.take_news(), &watcher.network);
            let must_cover = news.devices || !is_complete;
            if must_cover || is_audit_due {
                bridges::publish(network, &self.maps)?;
            }
            if must_cover {
                // Before any flow can be masqueraded to a new address, the sweeper knows of it.
                publish(&addresses, network.local_addresses());
                is_complete = self.cover(network)?;
            }
            let mut has_findings = is_audit_due && self.audit_pins_and_entries()?;
            if must_cover || has_tc_news {
                self.scan.read_classic(&mut classic)?;
            }
            if must_cover || has_tc_news || is_audit_due {
                has_findings |= self.audit_hooks(network);
            }
            if has_findings {
                is_complete = self.cover(network)?;
                self.scan.read_classic(&mut classic)?;
            }
            if news.routes || news.devices || has_findings {
                self.maps.new_route_epoch()?;
            }
            if let Some((covered, outcome)) = covered.take() {
                covered(outcome)?;
            }
            (is_audit_due, has_tc_news) = (false, false);
            tokio::select! {
                biased;
                _ = audits.tick() => is_audit_due = true,
                notified = classic_events.notified() => has_tc_news = notified.map(|()| true)?,
                followed = watcher.follow() => followed?,
                () = tokio::time::sleep(RETRY), if !is_complete => {}
            }
        }
    }

    /// Returns whether all went well. A device that fails does not hold up the others.
    fn cover(&mut self, network: &Network) -> Result<bool> {
        let mut is_complete = true;
        let (limit, known) = (self.maps.devices.capacity, mem::take(&mut self.left_out));
        for (&index, link) in &network.links {
            if self.written.len() >= limit as usize && !self.written.contains_key(&index) {
                if !known.contains(&index) {
                    let name = &link.name;
                    warn!(
                        "device {name:?} has no fast path: it is beyond the limit of {limit} devices"
                    );
                }
                self.left_out.insert(index);
                continue;
            }
            let guard = self.guards.get(&index).cloned().unwrap_or_default();
            let mut device = placement::device(network, index, link, &self.options.pod_detection);
            device.role |= guard.role | self.xdp_role(index);
            let placement = Placement::of(network, link, &self.options);
            // The programs read a device's entry, so that comes first.
            let covered = self
                .describe(index, device)
                .and_then(|()| self.attach(index, &link.name, placement, &guard))
                .and_then(|is_attached| {
                    device.role |= self.xdp_role(index);
                    self.describe(index, device).map(|()| is_attached)
                });
            is_complete &= covered.unwrap_or_else(|error| {
                warn!("device {:?}: {error:#}", link.name);
                false
            });
        }
        let gone: Vec<_> = self
            .written
            .keys()
            .copied()
            .filter(|index| !network.links.contains_key(index))
            .collect();
        is_complete &= gone.is_empty() || self.left_out.is_empty();
        for index in gone {
            self.attacher.forget(index)?;
            self.maps.attachments.remove(&index)?;
            self.maps.devices.remove(&index)?;
            self.attached.remove(&index);
            self.guards.remove(&index);
            self.written.remove(&index);
        }
        Ok(is_complete)
    }

    fn xdp_role(&self, index: u32) -> DeviceRole {
        let mut role = DeviceRole::empty();
        if self
            .attached
            .get(&index)
            .is_some_and(|it| it.hooks.contains(Hooks::XDP))
        {
            role.insert(DeviceRole::RUNS_XDP);
            let takes_frames = netdev::takes_xdp_frames(index).unwrap_or(false);
            role.set(DeviceRole::TAKES_XDP_FRAMES, takes_frames);
        }
        role
    }

    fn describe(&mut self, index: u32, device: Device) -> Result<()> {
        if self.written.get(&index) != Some(&device) {
            self.maps.devices.put(&index, device)?;
            self.written.insert(index, device);
        }
        Ok(())
    }

    /// Returns whether TC is attached. XDP is not tried over and over, since that can reset a NIC.
    fn attach(
        &mut self,
        index: u32,
        name: &str,
        placement: Placement,
        guard: &Guard,
    ) -> Result<bool> {
        let placed = match self.attached.remove(&index) {
            Some(last) if last.placement == placement && last.name == name => Ok(last),
            last => self.place(index, name, placement, last.map(|last| last.placement)),
        };
        let (hooks, problem) = match &placed {
            // CNI plugins rename and move a device as soon as they have made it. That event is next.
            Err(_) if !links::is_named(index, name) => return Ok(false),
            Err(error) => (Hooks::empty(), Text::new(&format!("{error:#}"))),
            Ok(placed) if placed.is_overtaken => (placed.hooks, Text::new(OVERTAKEN)),
            Ok(placed) => (placed.hooks, Text::new(&placed.problem)),
        };
        let is_attached = placed.is_ok();
        self.attached.extend(placed.map(|placed| (index, placed)));
        let status = Attachment {
            device: Text::new(name),
            hooks,
            problem,
            guard: Text::new(&guard.reason),
        };
        let last = self.maps.attachments.get(&index)?;
        if last != Some(status) {
            self.maps.attachments.put(&index, status)?;
            debug!("device {name:?}: {placement:?}");
            if !problem.as_str().is_empty() && last.is_none_or(|last| last.problem != problem) {
                warn!("device {name:?}: {}", problem.as_str());
            }
            if self.options.has_fast_path && !guard.role.is_empty() {
                info!(
                    "device {name:?} has no fast path, since it has {}",
                    guard.reason
                );
            }
        }
        Ok(is_attached)
    }

    fn place(
        &mut self,
        index: u32,
        name: &str,
        placement: Placement,
        before: Option<Placement>,
    ) -> Result<Placed> {
        let tc = self.attacher.place_tc(index, name, placement, before)?;
        let (hooks, problem) = match self.attacher.place_xdp(index, placement.xdp) {
            Ok(xdp) => (tc | xdp, placement.problem.to_owned()),
            Err(error) => (tc, format!("{error:#}")),
        };
        Ok(Placed {
            name: name.to_owned(),
            placement,
            hooks,
            problem,
            moves: 0,
            is_overtaken: false,
        })
    }
}

/// Wakes the readers only if the value is news.
fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    channel.send_if_modified(|known| mem::replace(known, value) != *known);
}
