//! Removes expired flow records. The programs remove one only when a packet comes for it.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use proxy_common::{
    flow::{Flow, Role},
    net::Tuple,
};
use tokio::sync::watch;
use tracing::{debug, warn};

use super::{idle, loads};
use crate::bpf::{self, maps::Maps};

pub(super) const PERIOD: Duration = Duration::from_secs(15);
/// Nothing in new maps is over yet, so the first sync and the first sweep of conntrack go first.
const HEAD_START: Duration = Duration::from_secs(2);
/// Some leftovers are rare, and finding them takes a lookup for each entry there is.
const PASSES_PER_THOROUGH_ONE: u64 = 20;

type Addresses = watch::Receiver<BTreeSet<IpAddr>>;

pub async fn run(maps: Arc<Maps>, mut addresses: Addresses) -> Result<()> {
    if maps.are_new() {
        addresses.mark_unchanged();
        rest(HEAD_START, &mut addresses).await?;
    }
    for pass in 0_u64.. {
        addresses.mark_unchanged();
        let is_thorough = pass.is_multiple_of(PASSES_PER_THOROUGH_ONE);
        // Records must expire whatever is wrong with conntrack.
        let outcomes = [
            sweep_records(&maps, &addresses, is_thorough),
            idle::sweep(&maps, is_thorough),
            loads::recount(&maps),
        ];
        for error in outcomes.into_iter().filter_map(Result::err) {
            warn!("sweeping flows: {error:#}");
        }
        rest(PERIOD, &mut addresses).await?;
    }
    Ok(())
}

async fn rest(at_most: Duration, addresses: &mut Addresses) -> Result<()> {
    let changed = tokio::time::timeout(at_most, addresses.changed()).await;
    Ok(changed.unwrap_or(Ok(()))?)
}

fn sweep_records(maps: &Maps, addresses: &Addresses, is_thorough: bool) -> Result<()> {
    let (now, timeouts, mut ended) = (bpf::now()?, maps.settings()?.timeouts, 0_u64);
    maps.flows.sweep(|key, flow| {
        let is_over = |flow: &Flow| {
            flow.is_expired(key.protocol, now, &timeouts)
                || has_lost_its_source(key, flow, addresses)
        };
        // The batch is some milliseconds old, which is time enough for a new flow to have the key.
        ended += u64::from(is_over(flow) && maps.flows.remove_if(key, is_over)?);
        Ok(())
    })?;
    if ended > 0 {
        debug!("swept {ended} flows");
    }
    if is_thorough {
        maps.flows.free_left_overs()
    } else {
        Ok(())
    }
}

/// No reply comes to an address that the node has lost.
fn has_lost_its_source(key: &Tuple, flow: &Flow, addresses: &Addresses) -> bool {
    flow.role == Role::OWNED
        && flow.source != key.source
        && !addresses.borrow().contains(&flow.source.ip())
}
