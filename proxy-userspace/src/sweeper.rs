//! Frees the flows that are over. The programs end those that a packet finds expired; this ends
//! those that no packet comes for. It has its own thread, and never holds up programming.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use anyhow::Result;
use proxy_common::{
    flow::{Claim, Flow},
    net::Tuple,
};
use tokio::sync::watch;
use tracing::{debug, warn};

use crate::kernel::{
    self,
    maps::{self, Maps},
};

const PERIOD: Duration = Duration::from_secs(15);
/// Leftover claims are rare, and finding them takes a lookup for each claim there is.
const PASSES_PER_CLAIM_CHECK: u64 = 20;

pub async fn run(maps: Arc<Maps>, mut addresses: watch::Receiver<BTreeSet<IpAddr>>) -> Result<()> {
    for pass in 0_u64.. {
        addresses.mark_unchanged();
        let mut swept = sweep_flows(&maps, &addresses);
        if pass.is_multiple_of(PASSES_PER_CLAIM_CHECK) {
            swept = swept.and_then(|()| sweep_claims(&maps));
        }
        if let Err(error) = swept {
            warn!("sweeping flows: {error:#}");
        }
        if let Ok(changed) = tokio::time::timeout(PERIOD, addresses.changed()).await {
            changed?;
        }
    }
    Ok(())
}

fn sweep_flows(maps: &Maps, addresses: &watch::Receiver<BTreeSet<IpAddr>>) -> Result<()> {
    let (now, timeouts) = (kernel::now()?, maps.settings()?.timeouts);
    let is_over = |key: &Tuple, flow: &Flow| {
        // No reply comes to an address that the node has lost.
        let has_lost_its_source = flow.outer_source != key.source
            && !addresses.borrow().contains(&flow.outer_source.ip());
        has_lost_its_source || flow.is_expired(key.protocol, now, &timeouts)
    };
    let mut ended = 0_u64;
    for table in maps.all_flows() {
        table.scan(|key, flow| {
            // The batch is some milliseconds old, which is time enough for a new flow to have the key.
            if is_over(key, flow)
                && let Some(flow) = table.get(key)?.filter(|flow| is_over(key, flow))
                && table.remove(key)?
            {
                ended += 1;
                for reply in [flow.inner(key).reversed(), flow.outer(key).reversed()] {
                    free_if_left_over(maps, &reply)?;
                }
            }
            Ok(())
        })?;
    }
    if ended > 0 {
        debug!("swept {ended} flows");
    }
    Ok(())
}

/// The tentative map recycles its own.
fn sweep_claims(maps: &Maps) -> Result<()> {
    maps.claims.scan(|reply, _| free_if_left_over(maps, reply))
}

fn free_if_left_over(maps: &Maps, reply: &Tuple) -> Result<()> {
    for table in maps.all_claims() {
        if let Some(claim) = table.get(reply)?
            && is_left_over(maps, reply, &claim)?
            && table.get(reply)? == Some(claim)
        {
            table.remove(reply)?;
        }
    }
    Ok(())
}

fn is_left_over(maps: &Maps, reply: &Tuple, claim: &Claim) -> Result<bool> {
    let key = claim.key(reply.protocol);
    // A flow that is being confirmed can slip between the two lookups once, but not twice.
    let find = || maps::find(maps.all_flows(), &key);
    let flow = find()?.map_or_else(find, |flow| Ok(Some(flow)))?;
    Ok(!flow.is_some_and(|flow| flow.answers_to(&key, reply)) && !claim.is_new(kernel::now()?))
}
