//! Keeps the Services' addresses local while IPVS's connections drain, since IPVS sees only packets
//! that are for the node.
//!
//! Routes do that in place of the device's addresses. A host's socket would take such an address
//! for its own, and break when the drain ends. A route can name another source address.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context as _, Result};
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::libc;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};

use super::DEVICE;
use crate::linux::{
    netlink::{Attributes, Header, Netlink, Writer},
    route,
};

/// The number by which these routes are known again. No routing daemon has it.
const PROTOCOL: u8 = 83;
/// Behind the route that the kernel makes for an address.
const METRIC: u32 = 1024;
const LOOPBACK: u32 = 1;
/// `rtmsg` after its first four bytes: the table, protocol, scope and type, and no flags.
const KIND: [u8; 8] = [
    libc::RT_TABLE_LOCAL,
    PROTOCOL,
    libc::RT_SCOPE_HOST,
    libc::RTN_LOCAL,
    0,
    0,
    0,
    0,
];

/// Puts a route in the place of each address that the device with this index has.
pub fn replace_addresses(device: u32) -> Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    let anywhere = [
        IpAddr::from(Ipv4Addr::new(203, 0, 113, 255)),
        Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
    ];
    let [v4, v6] = anywhere.map(source_towards);
    let (v4, v6) = (v4?, v6?);
    for ip in route::addresses_on(|name| name == DEVICE)? {
        if is_link_local(ip) {
            continue;
        }
        let adding = header(libc::RTM_NEWROUTE, ip).with(NLM_F_CREATE | NLM_F_REPLACE);
        let route = |request: &mut Writer| {
            describe(request, ip);
            if let Some(source) = if ip.is_ipv4() { v4 } else { v6 } {
                request.put(libc::RTA_PREFSRC, octets(source));
            }
        };
        let added = netlink.ask(adding, route, |_| {});
        added.with_context(|| format!("adding a local route to {ip}"))?;
        let address = |request: &mut Writer| {
            request.raw(&device.to_ne_bytes());
            request.put(libc::IFA_LOCAL, octets(ip));
        };
        let removed = netlink.ask(header(libc::RTM_DELADDR, ip), address, |_| {});
        removed.with_context(|| format!("removing {ip} from {DEVICE}"))?;
    }
    Ok(())
}

pub fn list() -> Result<BTreeSet<IpAddr>> {
    let mut found = BTreeSet::new();
    Netlink::open(NETLINK_ROUTE)?.dump_whole(
        Header::new(libc::RTM_GETROUTE, [0; 4]),
        |request| request.raw(&[0; KIND.len()]),
        |answer| {
            if let Some((kind, rest)) = answer.0.split_at_checked(KIND.len())
                && kind.starts_with(&KIND[..2])
            {
                let route = Attributes(rest);
                let v6 = route.array::<16>(libc::RTA_DST).map(IpAddr::from);
                found.extend(v6.or_else(|| route.array::<4>(libc::RTA_DST).map(IpAddr::from)));
            }
        },
    )?;
    Ok(found)
}

pub fn remove_unless(is_needed: impl Fn(IpAddr) -> bool) -> Result<()> {
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    for ip in list()?.into_iter().filter(|&ip| !is_needed(ip)) {
        let route = |request: &mut Writer| describe(request, ip);
        let removed = netlink.ask(header(libc::RTM_DELROUTE, ip), route, |_| {});
        removed.with_context(|| format!("removing the local route to {ip}"))?;
    }
    Ok(())
}

/// The address with which the host would reach `ip`, or else any of its own in that family.
fn source_towards(ip: IpAddr) -> Result<Option<IpAddr>> {
    let mut own = route::addresses_on(|name| name != DEVICE)?;
    own.retain(|&it| it.is_ipv4() == ip.is_ipv4() && !it.is_loopback() && !is_link_local(it));
    let routed = route::to(ip)?.and_then(|route| route.source);
    let routed = routed.filter(|source| own.contains(source));
    Ok(routed.or(own.first().copied()))
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Messages about routes and about addresses both start with the family and the prefix's length.
fn header(kind: u16, ip: IpAddr) -> Header {
    let preamble = if ip.is_ipv4() {
        [2, 32, 0, 0]
    } else {
        [10, 128, 0, 0]
    };
    Header::new(kind, preamble)
}

fn describe(request: &mut Writer, ip: IpAddr) {
    request.raw(&KIND);
    request
        .put(libc::RTA_DST, octets(ip))
        .put(libc::RTA_OIF, LOOPBACK.to_ne_bytes())
        .put(libc::RTA_PRIORITY, METRIC.to_ne_bytes());
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
