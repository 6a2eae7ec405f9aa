//! Writes each live flow of layout 2 into conntrack, with the NAT that the old programs gave it.
//!
//! The old programs stay attached, and each flow's record is removed once conntrack has the flow.

use anyhow::Result;
use proxy_common::{
    flow::{Flow, Mode, Phase, Role},
    net::{Protocol, Scope, Tuple},
    node::DeviceRole,
    service::Target,
    time::Timeouts,
};
use tracing::warn;

use super::guard;
use crate::{
    bpf::{self, maps::Maps, migration::layout2},
    linux::{
        conntrack::{Conntrack, Translation},
        nftables::Table,
    },
};

/// A datagram that passes at the wrong moment makes an entry that is in the way.
const ATTEMPTS: usize = 3;

pub struct Export<'a> {
    old: &'a layout2::Maps,
    /// `None` if Sluice is leaving the node.
    new: Option<&'a Maps>,
    conntrack: Conntrack,
    timeouts: Timeouts,
    /// The bridges whose frames conntrack may not see.
    bridges: Vec<u32>,
}

impl<'a> Export<'a> {
    pub fn open(old: &'a layout2::Maps, new: Option<&'a Maps>) -> Result<Self> {
        let (mut bridges, mut timeouts) = (Vec::new(), Timeouts::default());
        if let Some(maps) = new {
            timeouts = maps.settings()?.timeouts;
            maps.devices.scan(|_, device| {
                bridges.extend(
                    device
                        .role
                        .contains(DeviceRole::BRIDGE_PORT)
                        .then_some(device.routed_as),
                );
                Ok(())
            })?;
        }
        Ok(Self {
            old,
            new,
            conntrack: Conntrack::open()?,
            timeouts,
            bridges,
        })
    }

    pub fn run(mut self) -> Result<()> {
        let mut lost = self.round(true)?;
        self.old.stop_opening_flows()?;
        // For the flows that opened during the first.
        lost = lost.max(self.round(false)?);
        if lost > 0 {
            warn!("conntrack cannot take {lost} flows over, so they end");
        }
        Ok(())
    }

    /// Returns how many flows are lost.
    fn round(&mut self, is_first: bool) -> Result<u64> {
        // Without this the risk is a few microseconds for each flow.
        let strays = guard::dropping_strays(self.old, is_first)?;
        let _guard = Table::temporary("sluice-upgrade", &strays);
        let (old, mut lost, mut others) = (self.old, 0, Vec::new());
        old.scan(|key, flow| {
            if flow.is_of_a_service() || flow.is_left_to_conntrack() {
                // One that conntrack refuses must not cost the others theirs.
                lost += u64::from(!self.carry_over(key, flow).unwrap_or(false));
            } else if flow.outer(key).from() != key.from() {
                others.push((*key, *flow));
            }
            Ok(())
        })?;
        // These only had their source port changed. Some are a Service's flow on its way out.
        for (key, flow) in others {
            let is_part = self
                .conntrack
                .find(&flow.outer(&key).reversed())?
                .is_some_and(|it| it.is_redirected());
            lost += u64::from(!is_part && !self.carry_over(&key, &flow).unwrap_or(false));
        }
        Ok(lost)
    }

    /// Returns false for a live flow that cannot go on.
    fn carry_over(&mut self, key: &Tuple, old: &layout2::Flow) -> Result<bool> {
        let flow = old.converted(key, old.role().unwrap_or(Role::OWNED));
        let mut is_detoured = false;
        if old.has_stand_in()
            || flow.phase(key.protocol) == Phase::Closed
            || flow.is_expired(key.protocol, bpf::now()?, &self.timeouts)
        {
            return Ok(true);
        }
        if let Some(maps) = self.new {
            // Its backend has gone, so it picks again once the programs are switched.
            if key.protocol == Protocol::UDP
                && old.is_of_a_service()
                && !maps.keeps_flow(&key.to(), &flow.backend(key))?
            {
                return Ok(true);
            }
            is_detoured = self.keep_record(maps, key, old, flow)?;
        }
        if flow.role == Role::RELAYED {
            return Ok(self.new.is_some());
        }
        if old.is_left_to_conntrack() {
            return Ok(true);
        }
        self.hand_over(key, old, &flow, is_detoured)
    }

    /// Returns whether the flow's replies must be kept from crossing a bridge.
    fn keep_record(
        &self,
        maps: &Maps,
        key: &Tuple,
        old: &layout2::Flow,
        mut flow: Flow,
    ) -> Result<bool> {
        if old.role().is_some() {
            flow.service = maps.frontend(&key.to())?.unwrap_or_default().service;
            return maps.flows.insert(key, &flow).map(|()| false);
        }
        // Its backend may speak first, before the egress program has seen the flow.
        let mut leaving = old.outer(key);
        if leaving.source == key.source
            && self.bridges.contains(&old.client_device)
            && maps.settings()?.unfiltered_bridges.carry(&key.source)
            && maps
                .targets
                .get(&leaving.to())?
                .is_some_and(|it| it.contains(Target::ON_THIS_NODE))
        {
            leaving.scope = Scope::ROUTED;
            let mut passing = old.converted(&leaving, Role::PASSING);
            passing.mode.insert(Mode::DETOURED);
            return maps.flows.insert(&leaving, &passing).map(|()| true);
        }
        Ok(false)
    }

    fn hand_over(
        &mut self,
        key: &Tuple,
        old: &layout2::Flow,
        flow: &Flow,
        is_detoured: bool,
    ) -> Result<bool> {
        // SCTP's entries need tags that no record has.
        if key.protocol == Protocol::SCTP {
            return Ok(false);
        }
        let now = bpf::now()?;
        let remaining = flow
            .timeout(key.protocol, now, &self.timeouts)
            .saturating_sub(flow.idle(now));
        let is_opening = flow.phase(key.protocol) == Phase::Opening;
        let mut translation = Translation {
            original: *key,
            delivered: old.outer(key),
            is_answered: !is_opening,
            closed_by: None,
            timeout: remaining.div_ceil(1000),
            mark: 0,
        };
        // Netfilter may have masqueraded it: the host's before the programs saw it, any other after.
        if old.is_from_host() {
            // An entry that a reply began, after the first had gone, has the flow the wrong way.
            let entry = self.conntrack.find(&key.reversed())?;
            if let Some(entry) = entry.filter(|it| it.reply == key.reversed()) {
                (translation.original, translation.mark) = (entry.original, entry.mark);
            }
        } else if let Some(entry) = self.conntrack.find(&old.inner(key))? {
            translation.mark = entry.mark;
            let masqueraded = entry.reply.reversed();
            if masqueraded != entry.original && entry.original == old.inner(key) {
                let on_its_way_out = self.old.find(&masqueraded)?;
                translation.delivered =
                    on_its_way_out.map_or(masqueraded, |it| it.outer(&masqueraded));
            }
        }

        let in_the_way = [translation.original, old.inner(key), translation.delivered];
        // With its old entries, a segment that the programs have let go of would pass for known.
        self.forget(&in_the_way)?;
        if is_detoured {
            self.old.detour_replies(key, old)?;
        }
        self.old.leave_to_conntrack(key, is_detoured)?;
        for _ in 0..ATTEMPTS {
            if self.conntrack.create(&translation)? {
                return Ok(true);
            }
            self.forget(&in_the_way)?;
        }
        Ok(false)
    }

    fn forget(&mut self, tuples: &[Tuple]) -> Result<()> {
        for tuple in tuples {
            if let Some(entry) = self.conntrack.find(tuple)? {
                self.conntrack.delete(&entry)?;
            }
        }
        self.conntrack.flush()
    }
}

/// Marks each connection that the old programs may have carried past conntrack.
pub fn make_liberal(old: &layout2::Maps) -> Result<()> {
    // The old agent would take seconds to see that conntrack is strict again, if it runs at all.
    old.stop_promoting_flows()?;
    let mut conntrack = Conntrack::open()?;
    old.scan(|key, flow| {
        if key.protocol == Protocol::TCP && flow.is_of_a_service() && !flow.is_from_host() {
            conntrack.make_liberal(&flow.inner(key))?;
        }
        Ok(())
    })
}
