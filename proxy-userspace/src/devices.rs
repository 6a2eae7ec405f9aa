//! Follows the node's devices, and keeps the programs attached to them.
//!
//! This has a thread to itself: a new pod's device must not wait for a sync of Services.

pub mod attach;
mod links;
pub mod on_link;
mod placement;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use nix::net::if_::if_nametoindex;
use proxy_common::{
    net::Socket,
    node::{Attachment, Device},
    service::{Frontend, FrontendKind, Text},
};
use tokio::sync::{oneshot, watch};
use tracing::{debug, warn};

use self::{
    attach::Attacher,
    links::{Network, Watcher},
    on_link::OnLink,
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
    /// The LoadBalancer IPs and externalIPs, with their ports.
    external: Vec<Socket>,
    on_link: Option<OnLink>,
}

impl Devices {
    pub fn adopt(options: Options, programs: Programs, maps: Arc<Maps>) -> Result<Self> {
        Ok(Self {
            attacher: Attacher::new(programs, options.prefer_clsact),
            written: maps.devices.entries()?,
            attached: BTreeMap::new(),
            external: external_frontends(&maps)?,
            on_link: None,
            options,
            maps,
        })
    }

    /// Publishes the node's `addresses`, and says `covered` once every device has been seen to.
    pub async fn follow(
        mut self,
        addresses: watch::Sender<BTreeSet<IpAddr>>,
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
        let (mut is_complete, mut has_new_frontends) = (false, false);
        loop {
            let news = watcher.take_news();
            if news.devices || !is_complete {
                // Before any flow can be masqueraded to a new address, the sweeper knows of it.
                let local = watcher.network.local_addresses();
                addresses.send_if_modified(|known| std::mem::replace(known, local) != *known);
                is_complete = self.cover(&watcher.network)?;
            }
            if news.devices || has_new_frontends {
                self.route_on_link(&watcher).await;
                has_new_frontends = false;
            }
            if news.routes || news.devices {
                self.maps.new_epoch()?;
            }
            if let Some(covered) = covered.take() {
                let _ = covered.send(());
            }
            tokio::select! {
                biased;
                received = watcher.receive() => watcher.apply(received?).await?,
                () = self.maps.frontends_changed.notified() => {
                    self.external = external_frontends(&self.maps)?;
                    has_new_frontends = true;
                }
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

    async fn route_on_link(&mut self, watcher: &Watcher) {
        let wanted = OnLink::among(&self.external, &watcher.network);
        if self.on_link.as_ref() != Some(&wanted) {
            let installed = wanted.install(&watcher.requests).await;
            if let Err(error) = &installed {
                warn!("the host may not reach frontends in its own subnets: {error:#}");
            }
            self.on_link = installed.is_ok().then_some(wanted);
        }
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
        // CNI plugins rename and move a device as soon as they have made it. That event is next.
        if tc.is_err() && if_nametoindex(name) != Ok(index) {
            return Ok(false);
        }
        let xdp = tc
            .as_ref()
            .ok()
            .map(|_| self.attacher.place_xdp(index, name, placement.xdp));
        let outcomes = [Some(&tc), xdp.as_ref()];
        let outcomes = || outcomes.iter().flatten();
        let problem = outcomes().find_map(|outcome| outcome.as_ref().err());
        let status = Attachment {
            device: Text::new(name),
            hooks: outcomes()
                .filter_map(|outcome| outcome.as_ref().ok().copied())
                .collect(),
            problem: Text::new(
                &problem
                    .map(|error| format!("{error:#}"))
                    .unwrap_or_default(),
            ),
        };
        if self.maps.attachments.get(&index)? != Some(status) {
            self.maps.attachments.put(&index, status)?;
            match problem {
                Some(error) => warn!("device {name:?}: {error:#}"),
                None => debug!("device {name:?}: {placement:?}"),
            }
        }
        if tc.is_ok() {
            self.attached.insert(index, (placement, status));
        } else {
            self.attached.remove(&index);
        }
        Ok(tc.is_ok())
    }
}

fn external_frontends(maps: &Maps) -> Result<Vec<Socket>> {
    let frontends: Vec<(Socket, Frontend)> = maps.frontends.entries()?;
    let kinds = [FrontendKind::LOAD_BALANCER, FrontendKind::EXTERNAL_IP];
    let external = frontends
        .iter()
        .filter(|(_, frontend)| kinds.contains(&frontend.kind));
    Ok(external.map(|(socket, _)| *socket).collect())
}
