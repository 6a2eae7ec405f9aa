//! What the first node's Service maps hold, as `bpftool` reads them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use lab::{Lab, eventually};
use proxy_common::{
    balance::MaglevPage,
    net::{Address, L4Addr},
    service::{BackendKey, Frontend, Range, Service, ServiceId, ServiceName, Slot},
};

use super::{kernel::entries, operator::await_idle};

pub const MAPS: &str = "/sys/fs/bpf/sluice/maps";

/// A line for each entry. IDs and generations depend on history, so they are resolved.
pub fn contents(lab: &Lab) -> Result<BTreeSet<String>> {
    let names: BTreeMap<ServiceId, ServiceName> =
        entries(lab.node(0), "service_names")?.into_iter().collect();
    let services: BTreeMap<ServiceId, Service> =
        entries(lab.node(0), "services")?.into_iter().collect();
    let name = |id: ServiceId| match names.get(&id) {
        Some(it) => format!(
            "{}:{}/{}",
            it.name.as_str(),
            it.port_name.as_str(),
            it.ip_version
        ),
        None => format!("#{}", id.id),
    };
    let slot = |it: Slot| {
        let is_current = services
            .get(&it.service)
            .is_some_and(|port| port.generation == it.generation);
        format!("{} {} {is_current}", name(it.service), it.index)
    };
    let member = |it: BackendKey| format!("{} {:?} {}", name(it.service), it.address, it.port);

    let mut lines: BTreeSet<_> = names.keys().map(|&id| name(id)).collect();
    macro_rules! add {
        ($map:literal, |$key:ident: $k:ty, $value:ident: $v:ty| $line:expr) => {
            for ($key, $value) in entries::<$k, $v>(lab.node(0), $map)? {
                lines.insert(format!("{} {:?}", $map, $line));
            }
        };
    }
    add!("services", |id: ServiceId, it: Service| (
        name(id),
        Service {
            generation: 0,
            ..it
        }
    ));
    add!("frontends", |at: L4Addr, it: Frontend| (
        at,
        name(it.service),
        it.kind,
        [it.pods, it.host, it.outside]
    ));
    add!("backends", |at: Slot, it: L4Addr| (slot(at), it));
    add!("maglev", |at: Slot, it: MaglevPage| (
        slot(at),
        &it.places[..8]
    ));
    add!("endpoints", |at: BackendKey, state: u64| (
        member(at),
        state
    ));
    add!("homes", |at: BackendKey, home: Address| (member(at), home));
    add!("loads", |at: BackendKey, _load: i32| member(at));
    add!("ranges", |at: Range, _one: u8| (
        name(at.service),
        at.address,
        at.prefix_bits
    ));
    add!("targets", |at: L4Addr, _one: u8| at);
    add!("addresses", |at: Address, role: u8| (at, role));
    add!("nodes", |at: Address, _one: u8| at);
    Ok(lines)
}

/// Fails unless the maps, links and routes are what a first start on this node makes them.
pub fn equal_a_fresh_starts(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let state = || {
        let mut lines = contents(lab)?;
        for listing in [
            "-brief link",
            "-4 route show table all",
            "-6 route show table all",
        ] {
            lines.extend(
                node.run(&format!("ip {listing}"))?
                    .lines()
                    .map(str::to_owned),
            );
        }
        anyhow::Ok(lines)
    };
    node.unplug_dropped_pods();
    await_idle(lab)?;
    let before = state()?;
    node.agent.stop()?;
    node.sluice("cleanup")?;
    node.agent.start()?;
    eventually("a fresh start has made the same", || {
        let fresh = state()?;
        let [extra, missing]: [Vec<_>; 2] =
            [(&before, &fresh), (&fresh, &before)].map(|(a, b)| a.difference(b).take(10).collect());
        ensure!(before == fresh, "extra: {extra:#?}, missing: {missing:#?}");
        Ok(())
    })
}
