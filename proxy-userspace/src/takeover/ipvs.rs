//! Drains what kube-proxy's IPVS mode leaves: virtual servers, IP sets, and the device that has
//! every Service's address.
//!
//! IPVS translates its connections itself, so they need their virtual server until they close. New
//! flows never reach it, because Sluice's table has translated them by then.

mod connections;
pub mod routes;

use std::{collections::BTreeSet, net::IpAddr, thread, time::Duration};

use anyhow::{Context as _, Result};
use netlink_sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE};
use nix::{libc, net::if_::if_nametoindex};
use proxy_common::net::{L4Addr, Protocol};
use tracing::warn;

use crate::{
    bpf::maps::Maps,
    linux::netlink::{Attributes, Header, Netlink, Writer},
};

pub const DEVICE: &str = "kube-ipvs0";

/// The sets' names start so, after `KUBE-` or `KUBE-6-`.
const SETS: [&str; 7] = [
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
    "LOAD-BALANCE",
    "LOOP-BACK",
    "NODE-PORT",
];

pub fn device() -> Option<u32> {
    if_nametoindex(DEVICE).ok()
}

/// Removes the virtual servers that have no connection, and returns the others. `known` are those that
/// it gave last. With none left the device goes, which is how the rest is found after a restart.
pub fn drain(maps: &Maps, index: u32, known: &BTreeSet<L4Addr>) -> Result<BTreeSet<L4Addr>> {
    routes::replace_addresses(index)?;
    let routed = routes::list()?;
    // Others may be keepalived's.
    let is_kube_proxys = |server: &L4Addr| {
        let is_known = known.contains(server) || routed.contains(&server.address.ip());
        Ok(is_known || maps.frontend(server)?.is_some())
    };
    let busy = remove_idle_servers(is_kube_proxys).context("removing IPVS's virtual servers")?;
    let needed: BTreeSet<_> = busy.iter().map(|server| server.address.ip()).collect();
    routes::remove_unless(|ip| needed.contains(&ip))?;
    if busy.is_empty() {
        remove_device(index)?;
    }
    Ok(busy)
}

fn remove_device(index: u32) -> Result<()> {
    // They do nothing without their rules.
    if let Err(error) = remove_sets() {
        warn!("some of kube-proxy's IP sets stay: {error:#}");
    }
    let header = Header::new(libc::RTM_DELLINK, [0; 4]);
    let mut netlink = Netlink::open(NETLINK_ROUTE)?;
    // The rest of `ifinfomsg`: the index, and no flags.
    let link = [index, 0, 0];
    let removed = netlink.ask(
        header,
        |request| request.raw(bytemuck::bytes_of(&link)),
        |_| {},
    );
    removed.with_context(|| format!("removing {DEVICE}"))
}

/// Returns those that are busy.
fn remove_idle_servers(is_ours: impl Fn(&L4Addr) -> Result<bool>) -> Result<BTreeSet<L4Addr>> {
    const DELETE: u8 = 3;
    const LIST: u8 = 4;
    const SERVER: u16 = 1;
    /// Its family, protocol, address and port.
    const IDENTITY: [u16; 4] = [1, 2, 3, 4];

    let mut netlink = Netlink::open(NETLINK_GENERIC)?;
    let Some(subsystem) = netlink.generic_subsystem("IPVS")? else {
        return Ok(BTreeSet::new());
    };
    let header = |command| Header::new(subsystem, [command, 1, 0, 0]);
    let in_use = connections::busy_servers()?;
    let (mut busy, mut doomed) = (BTreeSet::new(), Vec::new());
    Netlink::open(NETLINK_GENERIC)?.dump(
        header(LIST),
        |_| {},
        |_, answer| {
            let server = answer.nested(SERVER);
            if let Some(socket) = socket_of(server)
                && is_ours(&socket)?
            {
                if in_use.contains(&socket) {
                    busy.insert(socket);
                } else {
                    doomed.push(server.0.to_vec());
                }
            }
            Ok(())
        },
    )?;
    doomed.iter().try_for_each(|server| {
        let fields = Attributes(server).iter();
        netlink.ask(
            header(DELETE),
            |request| {
                request.nest(SERVER, |identity| {
                    for (kind, value) in fields.filter(|(kind, _)| IDENTITY.contains(kind)) {
                        identity.put(kind, value);
                    }
                });
            },
            |_| {},
        )
    })?;
    Ok(busy)
}

/// Returns `None` for a server that goes by firewall mark.
fn socket_of(server: Attributes<'_>) -> Option<L4Addr> {
    let number = |kind| server.array(kind).map(u16::from_ne_bytes);
    let octets: [u8; 16] = server.array(3)?;
    let ip = match number(1)?.into() {
        libc::AF_INET => IpAddr::from(*octets.first_chunk::<4>()?),
        _ => IpAddr::from(octets),
    };
    let number = number(2)?.try_into().ok()?;
    Some(L4Addr::new(ip.into(), server.be16(4)?, Protocol { number }))
}

fn remove_sets() -> Result<()> {
    const SUBSYSTEM: u8 = 6;
    const DESTROY: Header = Header::netfilter(SUBSYSTEM, 3, 2);
    const LIST: Header = Header::netfilter(SUBSYSTEM, 7, 2);
    const PROTOCOL: u16 = 1;
    const NAME: u16 = 2;
    /// With the bit that says it is in network order.
    const FLAGS: u16 = 6 | 1 << 14;
    const NAMES_ONLY: u32 = 1 << 1;
    const VERSION: [u8; 1] = [6];

    let mut names = Vec::new();
    Netlink::netfilter()?.dump(
        LIST,
        |request| _ = request.put(PROTOCOL, VERSION).be32(FLAGS, NAMES_ONLY),
        |_, set| {
            names.extend(
                set.text(NAME)
                    .filter(|name| is_its_set(name))
                    .map(str::to_owned),
            );
            Ok(())
        },
    )?;
    let mut netlink = Netlink::netfilter()?;
    let mut destroy = |name: &String| {
        let request = |request: &mut Writer| {
            request.put(PROTOCOL, VERSION).text(NAME, name);
        };
        netlink.ask(DESTROY, request, |_| {}).context(name.clone())
    };
    // The kernel frees a deleted rule, and with it the rule's hold on a set, a little later.
    for _ in 0..20 {
        names.retain(|name| destroy(name).is_err());
        if names.is_empty() {
            break;
        }
        thread::sleep(Duration::from_millis(50));
    }
    names.iter().try_for_each(destroy)
}

fn is_its_set(name: &str) -> bool {
    let stem = name.strip_prefix("KUBE-6-").or(name.strip_prefix("KUBE-"));
    stem.is_some_and(|stem| SETS.iter().any(|set| stem.starts_with(set)))
}
