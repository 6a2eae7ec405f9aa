//! Corrects least-connections' counts. The programs miss the host's flows, those that a firewall
//! stops, and those that simply expire.
//!
//! The programs go on counting meanwhile, so only the difference that a recount finds is applied.

use std::collections::HashMap;

use anyhow::Result;
use proxy_common::{
    flow::Phase,
    net::L4Addr,
    service::{BackendKey, ServiceId},
};

use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{self, Stage},
};

pub fn recount(maps: &Maps) -> Result<()> {
    let mut excess: HashMap<BackendKey, i32> = maps.loads.entries()?;
    if excess.is_empty() {
        return Ok(());
    }
    let mut count = |service, backend: L4Addr| {
        if let Some(excess) =
            excess.get_mut(&BackendKey::new(service, backend.address, backend.port))
        {
            *excess = excess.saturating_sub(1);
        }
    };
    let (now, timeouts) = (bpf::now()?, maps.settings()?.timeouts);
    maps.flows.scan(|key, flow| {
        if flow.is_unknown_to_conntrack()
            && flow.phase(key.protocol) != Phase::Closed
            && !flow.is_expired(key.protocol, now, &timeouts)
        {
            count(flow.service, flow.backend(key));
        }
        Ok(())
    })?;
    let mut services = HashMap::<L4Addr, ServiceId>::new();
    conntrack::each_redirected(|entry| {
        if entry.stage != Stage::Closed {
            let destination = entry.original.to();
            let service = match services.get(&destination) {
                Some(&known) => known,
                None => *services
                    .entry(destination)
                    .or_insert(maps.frontend(&destination)?.unwrap_or_default().service),
            };
            count(service, entry.reply.from());
        }
        Ok(())
    })?;
    for (backend, excess) in excess {
        if excess != 0
            && let Some(load) = maps.loads.get(&backend)?
        {
            maps.loads
                .replace(&backend, load.saturating_sub(excess).max(0))?;
        }
    }
    Ok(())
}
