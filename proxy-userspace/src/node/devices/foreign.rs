//! Finds the other programs, filters and shapers on each device, which the fast path must not skip.

use std::collections::BTreeMap;

use anyhow::Result;
use proxy_common::node::DeviceRole;
use rtnetlink::packet_route::link::InfoKind;

use crate::{
    bpf::syscall,
    linux::{
        classic::{Classic, Filter, Hook},
        links::Network,
    },
};

/// Qdiscs that only order what a busy device has yet to send.
const PLAIN_QUEUES: &[&str] = &[
    "noqueue",
    "noop",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "fq_codel",
    "codel",
    "fq",
    "fq_pie",
    "pie",
    "sfq",
];

/// Who sees a hook's packets, in that order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub tcx: Vec<Filter>,
    pub classic: Vec<Filter>,
}

impl Chain {
    fn first_foreign(&self) -> Option<String> {
        let named = |filters: &[Filter], noun| {
            filters.iter().find_map(|filter| match filter {
                Filter::Foreign(kind) => Some(format!("a {kind} {noun}")),
                Filter::Ours => None,
            })
        };
        named(&self.tcx, "program").or_else(|| named(&self.classic, "filter"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceHooks {
    pub ingress: Chain,
    pub egress: Chain,
    pub shaper: Option<String>,
}

impl DeviceHooks {
    pub fn on(&self, hook: Hook) -> &Chain {
        match hook {
            Hook::Ingress => &self.ingress,
            Hook::Egress => &self.egress,
        }
    }

    fn on_mut(&mut self, hook: Hook) -> &mut Chain {
        match hook {
            Hook::Ingress => &mut self.ingress,
            Hook::Egress => &mut self.egress,
        }
    }
}

#[derive(Default)]
pub struct HookScan(pub BTreeMap<u32, DeviceHooks>);

impl HookScan {
    /// Classic TC announces its changes, so this need not be polled.
    pub fn read_classic(&mut self, classic: &mut Classic) -> Result<()> {
        self.0.clear();
        for (device, qdiscs) in classic.qdiscs()? {
            let hooks = self.0.entry(device).or_default();
            for hook in Hook::BOTH {
                hooks.on_mut(hook).classic = classic.filters(device, &qdiscs, hook)?;
            }
            let mut queues = qdiscs.queues.into_iter();
            hooks.shaper = queues.find(|kind| !PLAIN_QUEUES.contains(&kind.as_str()));
        }
        Ok(())
    }

    /// `ours` are the IDs of Sluice's programs.
    pub fn read_tcx(&mut self, network: &Network, ours: &[u32]) {
        for &device in network.links.keys() {
            for hook in Hook::BOTH {
                // The kernel has no TCX, or the device has just gone.
                let ids = syscall::tcx_programs(device, hook.into()).unwrap_or_default();
                let whose = |id| {
                    if ours.contains(id) {
                        Filter::Ours
                    } else {
                        Filter::Foreign("TCX".to_owned())
                    }
                };
                let hooks = self.0.entry(device).or_default();
                hooks.on_mut(hook).tcx = ids.iter().map(whose).collect();
            }
        }
    }

    /// A bridge's hooks lie on the way of its ports' packets, and so do a bond's members' on its.
    pub fn guard(&self, network: &Network, device: u32) -> Guard {
        let is_a = |index, kind| {
            network
                .links
                .get(&index)
                .is_some_and(|it| it.kind == Some(kind))
        };
        let master = network.links.get(&device).and_then(|link| link.master);
        let bridge = master.filter(|&master| is_a(master, InfoKind::Bridge));
        let members = (is_a(device, InfoKind::Bond)
            .then_some(&network.links)
            .into_iter())
        .flatten()
        .filter_map(|(&index, link)| (link.master == Some(device)).then_some(index));

        let (mut role, mut reasons) = (DeviceRole::empty(), Vec::new());
        for index in [device].into_iter().chain(bridge).chain(members) {
            let (Some(hooks), Some(link)) = (self.0.get(&index), network.links.get(&index)) else {
                continue;
            };
            let shaper = (hooks.shaper.as_ref()).map(|kind| format!("a {kind} qdisc"));
            for (guarded, side, reason) in [
                (
                    DeviceRole::GUARDED_IN,
                    "ingress",
                    hooks.ingress.first_foreign(),
                ),
                (
                    DeviceRole::GUARDED_OUT,
                    "egress",
                    hooks.egress.first_foreign().or(shaper),
                ),
            ] {
                let Some(reason) = reason else { continue };
                // A member's ingress comes before the bond's, so only XDP could skip it.
                let is_member = link.master == Some(device);
                role |= if is_member {
                    DeviceRole::GUARDED_OUT
                } else {
                    guarded
                };
                reasons.push(if index == device {
                    format!("{reason} on {side}")
                } else {
                    format!("{reason} on {side} of {}", link.name)
                });
            }
        }
        let reason = reasons.join(", ");
        Guard { role, reason }
    }
}

/// Why a device's packets stay on the kernel path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guard {
    pub role: DeviceRole,
    pub reason: String,
}
