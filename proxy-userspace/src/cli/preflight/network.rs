//! The node's devices and routes, and kube-proxy.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::Result;
use proxy_common::{
    net::Family,
    node::{FastPathBlockers, RELAY_PORT},
};

use super::{Findings, Level, cluster_ips, warnings_or};
use crate::{
    cli::as_agent::block_on,
    linux::route,
    node::{devices::survey::survey, tuning::ipsec::IpsecWatcher},
    takeover::{ipvs, kube_proxy, rules},
};

/// Those in which the node has an address that others could reach.
fn families() -> Result<Vec<Family>> {
    let is_routable = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let own = route::addresses_on(|device| device != ipvs::DEVICE)?;
    let mut families = vec![Family::V4, Family::V6];
    families.retain(|family| own.iter().any(|ip| family.has(*ip) && is_routable(ip)));
    Ok(families)
}

/// What keeps single devices' flows from the fast path. It needs a runtime.
pub fn obstacles_on_devices() -> Result<Vec<String>> {
    let obstacles = survey()?.into_iter().filter_map(|it| {
        let (device, problem, guard) = (it.device, it.problem, it.guard);
        match (problem, guard.as_str()) {
            ("", "") => None,
            ("", _) => Some(format!(
                "{device} has {guard}, which the fast path will not skip"
            )),
            _ => Some(format!("{device}: {problem}")),
        }
    });
    Ok(obstacles.collect())
}

pub fn devices() -> Result<Findings> {
    let warnings = block_on(async { obstacles_on_devices() })?;
    Ok(warnings_or("no other program is on their hooks", warnings))
}

pub fn forwarding() -> Result<Findings> {
    let warnings = families()?.into_iter().filter_map(|family| {
        let name = match family {
            Family::V4 => "net/ipv4/ip_forward",
            Family::V6 => "net/ipv6/conf/all/forwarding",
        };
        let is_off = fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim() == "0";
        let name = name.replace('/', ".");
        is_off.then(|| format!("Services of this family need `sysctl -w {name}=1`"))
    });
    Ok(warnings_or("on", warnings))
}

/// The host's packet must be routed before it meets the DNAT rules.
pub fn routes() -> Result<Findings> {
    let (cluster_ips, mut warnings) = (cluster_ips::find(), Vec::new());
    for family in families()? {
        let mut known: Vec<_> = cluster_ips.iter().copied().collect();
        known.retain(|&ip| family.has(ip));
        // An address that is for documentation, which only a default route covers.
        let anywhere = match family {
            Family::V4 => IpAddr::from(Ipv4Addr::new(203, 0, 113, 255)),
            Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1).into(),
        };
        let mut lack = None;
        if known.is_empty() && route::to(anywhere)?.is_none() {
            lack = Some(format!("no IPv{} default route", family as u8));
        }
        for ip in known {
            if route::to(ip)?.is_none() {
                lack = Some(format!("no route to ClusterIP {ip}"));
                break;
            }
        }
        warnings.extend(lack.map(|lack| {
            format!(
                "the host has {lack}: its own sockets reach ClusterIPs only if some route, through \
                 any gateway, covers the Service range"
            )
        }));
    }
    Ok(warnings_or("the host can reach ClusterIPs", warnings))
}

pub fn ipsec() -> Result<Findings> {
    let obstacles = block_on(async { IpsecWatcher::new()?.look() })?;
    let warning = obstacles.contains(FastPathBlockers::IPSEC).then(|| {
        "the node has IPsec policies: Services work, but no flow takes the fast path or is returned \
         directly"
            .to_owned()
    });
    Ok(warnings_or("no policies", warning))
}

pub fn direct_return() -> Findings {
    let needs = format!(
        "if a Service asks for it, nodes must let UDP port {RELAY_PORT} pass between them, with \
         packets 52 bytes (IPv4) or 72 bytes (IPv6) larger than the client's"
    );
    let suffix = format!(":{RELAY_PORT:04X}");
    let is_bound = |table: &str| {
        let sockets = fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default();
        let mut locals = sockets
            .lines()
            .filter_map(|it| it.split_whitespace().nth(1));
        locals.any(|local| local.ends_with(&suffix))
    };
    let warning = (is_bound("udp") || is_bound("udp6"))
        .then(|| format!("a socket of the host has its port; {needs}"));
    warnings_or(&needs, warning)
}

pub fn kube_proxy() -> Result<Findings> {
    if let Some(kube_proxy) = kube_proxy::find() {
        let warning = format!(
            "{kube_proxy}. Once it stops, Sluice takes its flows over and removes its rules"
        );
        return Ok(vec![(Level::Warning, warning)]);
    }
    let well = match rules::find()?.join(", ").as_str() {
        "" => "not running, and has left no rules".to_owned(),
        found => format!("not running; the agent will remove {found}"),
    };
    Ok(warnings_or(&well, []))
}
