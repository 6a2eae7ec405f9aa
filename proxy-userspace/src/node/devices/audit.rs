//! Compares the devices' hooks and entries with what the agent has put there.

use std::collections::BTreeMap;

use anyhow::Result;
use proxy_common::node::{Device, Hooks};
use tracing::warn;

use super::{Devices, attach, repairs::Drift};
use crate::linux::{
    classic::{Filter, Hook},
    links::{self, Network},
};

/// A program that also insists on being first would be overtaken for ever.
const MOST_MOVES: u8 = 4;

impl Devices {
    /// Scans the hooks, and forgets each attachment that is no more. Returns whether the devices
    /// must be covered again.
    pub(super) fn audit_hooks(&mut self, network: &Network) -> bool {
        self.scan.read_tcx(network, self.attacher.programs.ids());
        let mut has_news = false;
        for (&index, link) in &network.links {
            let guard = self.scan.guard(network, index);
            has_news |= self.guards.get(&index) != Some(&guard);
            self.guards.insert(index, guard);
            has_news |= self.audit_device(index, &link.name);
        }
        has_news
    }

    fn audit_device(&mut self, index: u32, name: &str) -> bool {
        let (Some(placed), Some(hooks)) = (self.attached.get_mut(&index), self.scan.0.get(&index))
        else {
            return false;
        };
        let mut lost =
            (placed.hooks.contains(Hooks::XDP) && !attach::has_xdp(index)).then_some("XDP");
        let (uses_tcx, mut is_overtaken) = (placed.hooks.contains(Hooks::TCX), false);
        for hook in Hook::BOTH {
            let Some(program) = placed.placement.on(hook) else {
                continue;
            };
            let chain = hooks.on(hook);
            let filters = if uses_tcx { &chain.tcx } else { &chain.classic };
            match filters.iter().position(|filter| *filter == Filter::Ours) {
                None => lost = Some(hook.name()),
                Some(0) => {}
                Some(_) if uses_tcx && placed.moves < MOST_MOVES => {
                    placed.moves += 1;
                    let finding = format!("another program is first on {}", hook.name());
                    (self.repairs).count(Drift::Order, format!("device {name:?}: {finding}"));
                    if let Err(error) = self.attacher.move_to_front(program, index, hook) {
                        warn!("device {name:?}: moving to the front: {error:#}");
                    }
                }
                Some(_) => is_overtaken = true,
            }
        }
        // A device that is on its way out loses its programs first.
        if let Some(hook) = lost.filter(|_| links::is_named(index, name)) {
            let finding = format!("device {name:?} has lost its {hook} program");
            self.repairs.count(Drift::Attachment, finding);
            self.attached.remove(&index);
            return true;
        }
        std::mem::replace(&mut placed.is_overtaken, is_overtaken) != is_overtaken
    }

    /// Returns whether the devices must be covered again.
    pub(super) fn audit_pins_and_entries(&mut self) -> Result<bool> {
        // Whoever removes the pins may still be at it. The next audit tries again.
        let repinned = self.attacher.programs.repin(&self.maps);
        for pin in (repinned.inspect_err(|error| warn!("{error:#}"))).unwrap_or_default() {
            let finding = format!("{} has been removed", pin.display());
            self.repairs.count(Drift::Pin, finding);
        }
        let entries: BTreeMap<u32, Device> = self.maps.devices.entries()?;
        let has_drifted = entries != self.written;
        if has_drifted {
            (self.repairs).count(Drift::DeviceEntry, "the `devices` map has been changed");
            self.written = entries;
        }
        Ok(has_drifted)
    }
}
