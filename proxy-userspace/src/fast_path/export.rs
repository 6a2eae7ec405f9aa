//! Writes a flow that the programs have opened into conntrack. From then on it is like any other.

use std::{thread, time::Duration};

use anyhow::Result;
use proxy_common::{
    flow::{Flow, Mode, Phase, Role},
    net::{Protocol, Tuple},
    service::{PassedOver, ServiceId},
};

use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{Conntrack, Stage, Translation},
};

pub fn export(maps: &Maps, conntrack: &mut Conntrack, keys: &[Tuple]) -> Result<()> {
    let (now, timeouts) = (bpf::now()?, maps.settings()?.timeouts);
    for key in keys {
        if let Some(flow) = maps.flows.find(key)?
            && flow.can_be_exported(key.protocol)
            && !flow.is_expired(key.protocol, now, &timeouts)
            && create(maps, conntrack, key, &flow)?
        {
            // Before the record goes, so that its tuples are never free.
            maps.ct_filter.insert(key);
            maps.ct_filter.insert(&flow.delivered(key));
            let_go(maps, conntrack, key, &flow)?;
        }
    }
    Ok(())
}

/// Adds the flow's entry. The record goes on serving it until [`let_go`].
fn create(maps: &Maps, conntrack: &mut Conntrack, key: &Tuple, flow: &Flow) -> Result<bool> {
    let (now, timeouts) = (bpf::now()?, maps.settings()?.timeouts);
    let remaining = flow
        .timeout(key.protocol, now, &timeouts)
        .saturating_sub(flow.idle(now));
    let translation = Translation {
        original: *key,
        delivered: flow.delivered(key),
        is_answered: flow.phase(key.protocol) != Phase::Opening,
        closed_by: flow.closed_by(),
        timeout: remaining.div_ceil(1000),
        mark: 0,
    };
    if conntrack.create(&translation)? {
        return Ok(true);
    }
    for tuple in [key, &translation.delivered] {
        match conntrack.find(tuple)? {
            // As when conntrack sees a SYN, a closed connection gives way.
            Some(entry) if entry.stage == Stage::Closed => conntrack.delete(&entry)?,
            // An agent has died in the middle of this export.
            Some(entry)
                if (entry.original, entry.reply.reversed()) == (*key, translation.delivered) =>
            {
                return Ok(true);
            }
            _ => {}
        }
    }
    conntrack.flush()?;
    conntrack.create(&translation)
}

/// Removes the record of a flow whose entry has been created.
fn let_go(maps: &Maps, conntrack: &mut Conntrack, key: &Tuple, flow: &Flow) -> Result<()> {
    let is_same =
        |now: &Flow| now.seed == flow.seed && now.phase(key.protocol) == flow.phase(key.protocol);
    let is_let_go = maps
        .flows
        .remove_if(key, |now| is_same(now) || key.protocol == Protocol::UDP)?
        && !has_missed_a_sweep(maps, key, flow)?;
    if !is_let_go {
        conntrack
            .find(key)?
            .map(|entry| conntrack.delete(&entry))
            .transpose()?;
        return conntrack.flush();
    }
    if flow.mode.contains(Mode::COUNTED) {
        maps.flows.insert(
            key,
            &Flow {
                role: Role::WATCHED,
                mode: Mode::COUNTED,
                ..*flow
            },
        )?;
    }
    Ok(())
}

/// The sweeper, or failover, may have deleted a UDP backend's entries before this one was there.
fn has_missed_a_sweep(maps: &Maps, key: &Tuple, flow: &Flow) -> Result<bool> {
    if key.protocol != Protocol::UDP || flow.service == ServiceId::NONE {
        return Ok(false);
    }
    let backend = maps.status(&key.to(), &flow.backend(key))?;
    // Where no probe reaches a backend, failover sweeps late, since a slow answer would clear it.
    let is_swept =
        backend.is_passed_over() && !backend.passed_over.contains(PassedOver::BY_COMPARISON);
    Ok(!backend.keeps_flows() || is_swept && flow.phase(key.protocol) == Phase::Opening)
}

/// For `sluice cleanup`, while the programs still serve. Returns how many live flows will end.
pub fn export_all(maps: &Maps) -> Result<u64> {
    maps.change_settings(|settings| settings.is_frozen = 1)?;
    await_handshakes(maps)?;
    let (mut conntrack, timeouts, mut lost) = (Conntrack::open()?, maps.settings()?.timeouts, 0);
    maps.flows.scan(|key, flow| {
        let is_live = match flow.phase(key.protocol) {
            Phase::Open | Phase::HalfClosed => true,
            Phase::Opening => key.protocol == Protocol::UDP,
            Phase::Closed => false,
        };
        if is_live && !flow.is_expired(key.protocol, bpf::now()?, &timeouts) {
            // One that conntrack refuses must not cost the others theirs.
            let goes_on = match flow.role {
                Role::OWNED => create(maps, &mut conntrack, key, flow).unwrap_or(false),
                Role::PASSING => flow.source_port == key.source_port,
                role => role != Role::RELAYED,
            };
            lost += u64::from(!goes_on);
        }
        Ok(())
    })?;
    Ok(lost)
}

/// Conntrack cannot take up a handshake that it has missed the start of.
fn await_handshakes(maps: &Maps) -> Result<()> {
    /// In milliseconds. It allows for one lost segment.
    const LONGEST: u32 = 1500;
    loop {
        let (now, mut is_any) = (bpf::now()?, false);
        maps.flows.scan_kept(|key, flow| {
            is_any |= flow.role == Role::OWNED
                && key.protocol == Protocol::TCP
                && flow.phase(key.protocol) == Phase::Opening
                && now.since(flow.opened_at) < LONGEST;
            Ok(())
        })?;
        if !is_any {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(20));
    }
}
