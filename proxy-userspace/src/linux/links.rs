//! The node's links and addresses, kept current over rtnetlink.
//!
//! Only the attributes that matter are decoded, so that no other can hide a link.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
    net::IpAddr,
};

use anyhow::{Context as _, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::{libc, net::if_::if_indextoname};
use rtnetlink::packet_route::{
    address::AddressFlags,
    link::{InfoKind, LinkLayerType},
};
use tracing::warn;

use super::netlink::{Attributes, Header, Message, Netlink, Subscription, messages};

/// kube-proxy's IPVS mode leaves every Service's address on this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// With U+FFFD for what is not UTF-8.
    pub name: String,
    pub layer: LinkLayerType,
    pub kind: Option<InfoKind>,
    pub master: Option<u32>,
    /// Whether it is tied to a device in another namespace.
    pub leads_elsewhere: bool,
    pub mac: [u8; 6],
    pub mtu: u32,
    /// In the order of their arrival.
    pub addresses: Vec<LinkAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub ip: IpAddr,
    pub prefix: u8,
    /// Whether packets may be masqueraded to it.
    pub is_source: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: BTreeMap<u32, Link>,
}

impl Network {
    pub fn own_links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter(|link| link.name != IPVS_DEVICE)
    }

    /// Leaves out IPv6's link-local addresses, of which every pod's device brings another.
    pub fn local_addresses(&self) -> BTreeSet<IpAddr> {
        let all = self
            .own_links()
            .flat_map(|link| &link.addresses)
            .map(|address| address.ip);
        all.filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
            .collect()
    }
}

/// What has changed.
#[derive(Default)]
pub struct News {
    pub devices: bool,
    /// Or a rule, or a neighbour's link address.
    pub routes: bool,
}

/// Whether the device with this index still has this name.
pub fn is_named(index: u32, name: &str) -> bool {
    if_indextoname(index).is_ok_and(|found| found.to_string_lossy() == name)
}

pub struct Watcher {
    pub network: Network,
    news: News,
    neighbours: HashMap<(u32, IpAddr), Vec<u8>>,
    events: Subscription,
}

impl Watcher {
    pub fn start() -> Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEIGH,
        ];
        // Subscribing first, no change falls between the listing and the events.
        let mut watcher = Self {
            network: Network::default(),
            news: News::default(),
            neighbours: HashMap::new(),
            events: Subscription::to_all(NETLINK_ROUTE, &groups)?,
        };
        watcher.list()?;
        Ok(watcher)
    }

    pub fn take_news(&mut self) -> News {
        mem::take(&mut self.news)
    }

    /// Waits for an event, and takes it in with those behind it. It is safe to cancel.
    pub async fn follow(&mut self) -> Result<()> {
        if let Some(events) = self.events.receive().await.context("following links")? {
            self.note_all(&events);
            return Ok(());
        }
        self.news.routes = true;
        self.list()
    }

    /// A dump can skip entries while others come and go, and a skipped link would be detached.
    fn list(&mut self) -> Result<()> {
        const MOST_DUMPS: usize = 20;
        let mut outcome = Ok(());
        self.network = Network::default();
        for _ in 0..MOST_DUMPS {
            let last = mem::take(&mut self.network);
            outcome = self.dump();
            if outcome.is_ok() && self.network == last {
                break;
            }
        }
        outcome
    }

    fn dump(&mut self) -> Result<()> {
        // With a filter, the kernel makes its datagrams large enough for the longest link.
        const SKIP_STATISTICS: u32 = 1 << 3;
        let [links, addresses, neighbours] =
            [libc::RTM_GETLINK, libc::RTM_GETADDR, libc::RTM_GETNEIGH]
                .map(|kind| Header::new(kind, [0; 4]));
        let links = Netlink::open(NETLINK_ROUTE)?.dump_raw(links, |request| {
            request.raw(&[0; 12]);
            request.put(libc::IFLA_EXT_MASK, SKIP_STATISTICS.to_ne_bytes());
        });
        self.note_all(&links.context("listing links")?);
        let addresses =
            Netlink::open(NETLINK_ROUTE)?.dump_raw(addresses, |request| request.raw(&[0; 4]));
        self.note_all(&addresses.context("listing addresses")?);
        let neighbours =
            Netlink::open(NETLINK_ROUTE)?.dump_raw(neighbours, |request| request.raw(&[0; 8]));
        self.neighbours.clear();
        self.note_all(&neighbours.context("listing neighbours")?);
        Ok(())
    }

    fn note_all(&mut self, bytes: &[u8]) {
        for message in messages(bytes) {
            if self.note(&message).is_none() {
                let kind = message.operation;
                warn!("ignoring an rtnetlink message of type {kind}, which cannot be decoded");
            }
        }
    }

    fn note(&mut self, message: &Message<'_>) -> Option<()> {
        let kind = u16::from(message.operation);
        let is_from_bridge = i32::from(message.preamble[0]) == libc::AF_BRIDGE;
        match kind {
            // Netlink's own, such as the end of a dump.
            ..libc::RTM_NEWLINK => {}
            // A bridge speaks of its ports in messages of its own, which are not about the links.
            libc::RTM_NEWLINK | libc::RTM_DELLINK if is_from_bridge => {}
            libc::RTM_NEWLINK => self.note_link(message)?,
            libc::RTM_DELLINK => {
                self.network.links.remove(&body(message, 0)?.0);
                self.news.devices = true;
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                self.note_address(message, kind == libc::RTM_NEWADDR)?;
            }
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                self.note_neighbour(message, kind == libc::RTM_NEWNEIGH)?;
            }
            _ => self.news.routes = true,
        }
        Some(())
    }

    fn note_link(&mut self, message: &Message<'_>) -> Option<()> {
        let (index, attributes) = body(message, 8)?;
        // A wireless driver's events come as messages about its link, and say nothing else of it.
        if attributes.get(libc::IFLA_WIRELESS).is_some() {
            return Some(());
        }
        let link = self.network.links.entry(index).or_default();
        let [.., low, high] = message.preamble;
        link.layer = u16::from_ne_bytes([low, high]).into();
        link.master = attributes.array(libc::IFLA_MASTER).map(u32::from_ne_bytes);
        link.leads_elsewhere = attributes.get(libc::IFLA_LINK_NETNSID).is_some();
        link.mac = attributes.array(libc::IFLA_ADDRESS).unwrap_or_default();
        link.mtu = attributes
            .array(libc::IFLA_MTU)
            .map_or(0, u32::from_ne_bytes);
        let info = attributes.nested(libc::IFLA_LINKINFO);
        link.kind = info.text(libc::IFLA_INFO_KIND).map(InfoKind::from);
        self.news.devices = true;
        let name = attributes.get(libc::IFLA_IFNAME)?.strip_suffix(&[0])?;
        link.name = String::from_utf8_lossy(name).into_owned();
        Some(())
    }

    fn note_address(&mut self, message: &Message<'_>, exists: bool) -> Option<()> {
        const FLAGS: u16 = 8;
        let [family, prefix, _, scope] = message.preamble;
        let (index, attributes) = body(message, 0)?;
        let (true, Some(link)) = (is_ip(family), self.network.links.get_mut(&index)) else {
            return Some(());
        };
        // On a point-to-point link, the plain address is the peer's.
        let local = attributes.get(libc::IFA_LOCAL);
        let ip = ip(local.or_else(|| attributes.get(libc::IFA_ADDRESS))?)?;
        let flags = attributes.array(FLAGS).map_or(0, u32::from_ne_bytes);
        let unfit = AddressFlags::Secondary
            | AddressFlags::Tentative
            | AddressFlags::Deprecated
            | AddressFlags::Dadfailed;
        let new = LinkAddress {
            ip,
            prefix,
            is_source: scope == libc::RT_SCOPE_UNIVERSE && flags & unfit.bits() == 0,
        };
        let is_same = |old: &LinkAddress| (old.ip, old.prefix) == (new.ip, new.prefix);
        match link.addresses.iter_mut().find(|old| is_same(old)) {
            _ if !exists => link.addresses.retain(|old| !is_same(old)),
            Some(old) => *old = new,
            None => link.addresses.push(new),
        }
        self.news.devices = true;
        Some(())
    }

    /// Most of a neighbour's events only say that it was reached again, and are no news.
    fn note_neighbour(&mut self, message: &Message<'_>, exists: bool) -> Option<()> {
        if !is_ip(message.preamble[0]) {
            return Some(());
        }
        let (index, attributes) = body(message, 4)?;
        let key = (index, ip(attributes.get(libc::NDA_DST)?)?);
        let mac = attributes.get(libc::NDA_LLADDR).filter(|_| exists);
        let old = match mac {
            Some(mac) => self.neighbours.insert(key, mac.to_vec()),
            None => self.neighbours.remove(&key),
        };
        // No hop is cached for a neighbour that was unknown.
        self.news.routes |= old.is_some() && old.as_deref() != mac;
        Some(())
    }
}

/// The device's index, and the attributes that start `skipped` bytes after it.
fn body<'a>(message: &Message<'a>, skipped: usize) -> Option<(u32, Attributes<'a>)> {
    let (&index, rest) = message.attributes.0.split_first_chunk()?;
    Some((u32::from_ne_bytes(index), Attributes(rest.get(skipped..)?)))
}

fn is_ip(family: u8) -> bool {
    [libc::AF_INET, libc::AF_INET6].contains(&family.into())
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}
