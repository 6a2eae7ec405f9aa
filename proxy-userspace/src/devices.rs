//! Follows the node's devices, and keeps the programs attached to them.
//!
//! This has a thread to itself: a new pod's device must not wait for a sync of Services.

pub mod attach;
mod links;
mod placement;
mod qdisc;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use nix::net::if_::if_nametoindex;
use proxy_common::{
    node::{Attachment, Device, Hooks},
    service::Text,
};
use tokio::sync::{oneshot, watch};
use tracing::{debug, warn};

pub use self::links::Subnet;
use self::{
    attach::Attacher,
    links::{Network, Watcher},
    placement::Placement,
};
use crate::{
    kernel::{maps::Maps, programs::Programs},
    plan::surroundings::PodDetection,
};

const RETRY: Duration = Duration::from_secs(1);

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
    written: BTreeMap<u32, Device>,
    attached: BTreeMap<u32, (Placement, Attachment)>,
}

impl Devices {
    pub fn adopt(options: Options, programs: Programs, maps: Arc<Maps>) -> Result<Self> {
        Ok(Self {
            attacher: Attacher::new(programs, options.prefer_clsact),
            written: maps.devices.entries()?,
            attached: BTreeMap::new(),
            options,
            maps,
        })
    }

    /// Publishes the node's `addresses` and `subnets`, and says `covered` once every device has been seen to.
    pub async fn follow(
        mut self,
        addresses: watch::Sender<BTreeSet<IpAddr>>,
        subnets: watch::Sender<Vec<Subnet>>,
        covered: oneshot::Sender<()>,
    ) -> Result<()> {
        let mut watcher = Watcher::start().await?;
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
        let mut covered = Some(covered);
        let mut is_complete = false;
        loop {
            let news = watcher.take_news();
            if news.devices || !is_complete {
                // Before any flow can be masqueraded to a new address, the sweeper knows of it.
                publish(&addresses, watcher.network.local_addresses());
                publish(&subnets, watcher.network.subnets());
                is_complete = self.cover(&watcher.network)?;
            }
            if news.routes || news.devices {
                self.maps.new_epoch()?;
            }
            if let Some(covered) = covered.take() {
                let _ = covered.send(());
            }
            tokio::select! {
                received = watcher.receive() => watcher.apply(received?).await?,
                () = tokio::time::sleep(RETRY), if !is_complete => {}
            }
        }
    }

    /// Gives whether all went well. A device that fails does not hold up the others.
    fn cover(&mut self, network: &Network) -> Result<bool> {
        let mut is_complete = true;
        for (&index, link) in &network.links {
            let device = placement::device(network, index, link, &self.options.pod_detection);
            let placement = Placement::of(network, link, &self.options);
            // The programs read a device's entry, so that comes first.
            let covered = self
                .describe(index, device)
                .and_then(|()| self.attach(index, &link.name, placement));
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
        for index in gone {
            attach::forget(index)?;
            self.maps.attachments.remove(&index)?;
            self.maps.devices.remove(&index)?;
            self.attached.remove(&index);
            self.written.remove(&index);
        }
        Ok(is_complete)
    }

    fn describe(&mut self, index: u32, device: Device) -> Result<()> {
        if self.written.get(&index) != Some(&device) {
            self.maps.devices.put(&index, device)?;
            self.written.insert(index, device);
        }
        Ok(())
    }

    /// Gives whether TC is attached. XDP is not tried over and over, since that can reset a NIC.
    fn attach(&mut self, index: u32, name: &str, placement: Placement) -> Result<bool> {
        let last = self.attached.get(&index);
        if last
            .is_some_and(|(placed, status)| *placed == placement && status.device.as_str() == name)
        {
            return Ok(true);
        }
        let before = last.map(|(placed, _)| *placed);
        let tc = self.attacher.place_tc(index, name, placement, before);
        let is_attached = tc.is_ok();
        let (hooks, problem) = match tc {
            // CNI plugins rename and move a device as soon as they have made it. That event is next.
            Err(_) if if_nametoindex(name) != Ok(index) => return Ok(false),
            Err(error) => (Hooks::empty(), format!("{error:#}")),
            Ok(tc) => match self.attacher.place_xdp(index, name, placement.xdp) {
                Ok(xdp) => (tc | xdp, placement.problem.to_owned()),
                Err(error) => (tc, format!("{error:#}")),
            },
        };
        let status = Attachment {
            device: Text::new(name),
            hooks,
            problem: Text::new(&problem),
            guard: Text::new(""),
        };
        if self.maps.attachments.get(&index)? != Some(status) {
            self.maps.attachments.put(&index, status)?;
            debug!("device {name:?}: {placement:?}");
            if !problem.is_empty() {
                warn!("device {name:?}: {problem}");
            }
        }
        if is_attached {
            self.attached.insert(index, (placement, status));
        } else {
            self.attached.remove(&index);
        }
        Ok(is_attached)
    }
}

/// Wakes the readers only if the value is news.
fn publish<T: PartialEq>(channel: &watch::Sender<T>, value: T) {
    channel.send_if_modified(|known| std::mem::replace(known, value) != *known);
}
