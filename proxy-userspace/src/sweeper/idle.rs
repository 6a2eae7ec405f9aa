//! Frees the fast path's idle entries, and gives conntrack the timeouts that it cannot work out.
//!
//! Conntrack keeps a connection for only minutes while data goes unacknowledged, which is how it
//! gets rid of those whose client has vanished. It cannot see that on a promoted connection. Nor
//! does it know when a promoted UDP flow had its last datagram.

use anyhow::Result;
use proxy_common::{
    fast::{FastEntry, Standing, TRUST},
    net::{Protocol, Tuple},
    time::{Instant, Timeouts},
};

use super::expiry::PERIOD;
use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{Conntrack, Stage},
};

/// In milliseconds. By then an entry would have to be earned anew in any case.
const LONGEST_IDLE: u32 = 30_000;
/// In seconds: the kernel's own timeout, less the time until a sweep comes by.
const UNACKNOWLEDGED: u32 = 270;

pub fn sweep(maps: &Maps, is_thorough: bool) -> Result<()> {
    let (now, timeouts) = (bpf::now()?, maps.settings()?.timeouts);
    let established = timeouts.established / 1000;
    let (mut conntrack, mut kept) = (Conntrack::open()?, 0);
    let newly_idle = TRUST + 2 * u32::try_from(PERIOD.as_millis())?;
    maps.fast.scan(|key, entry| {
        let idle = now.since(entry.seen_at);
        let is_over = if idle < TRUST {
            false
        } else if entry.is_liberal == 0 {
            if key.protocol == Protocol::UDP
                && entry.standing == Standing::PROMOTED
                && idle <= newly_idle
            {
                renew_udp(&mut conntrack, key, idle, &timeouts)?;
            }
            idle > LONGEST_IDLE
                && twin_of(maps, entry)?.is_none_or(|twin| now.since(twin.seen_at) > LONGEST_IDLE)
        } else if is_thorough || idle <= newly_idle {
            !tend(maps, &mut conntrack, (key, entry), now, established)?
        } else {
            // It guards against stray resets while there is room for that.
            kept > maps.fast.capacity / 2
        };
        kept += u32::from(!is_over);
        if is_over {
            maps.fast.remove(key)?;
        } else {
            maps.fast_filter.insert(key);
        }
        Ok(())
    })?;
    maps.fast_filter.age();
    Ok(())
}

fn twin_of(maps: &Maps, entry: &FastEntry) -> Result<Option<FastEntry>> {
    maps.fast.get(&entry.twin_key())
}

/// Gives the flow the time that it would have left, had conntrack seen its last datagram.
fn renew_udp(conntrack: &mut Conntrack, key: &Tuple, idle: u32, timeouts: &Timeouts) -> Result<()> {
    let Some(tracked) = conntrack.find(key)? else {
        return Ok(());
    };
    let lifetime = if tracked.is_assured {
        timeouts.udp_stream
    } else {
        timeouts.udp
    };
    let remaining = lifetime.saturating_sub(idle).div_ceil(1000);
    if tracked.timeout < remaining {
        conntrack.set_timeout(key, remaining)?;
    }
    Ok(())
}

/// For a promoted connection that is silent in one direction. Returns whether conntrack has it.
fn tend(
    maps: &Maps,
    conntrack: &mut Conntrack,
    (key, entry): (&Tuple, &FastEntry),
    now: Instant,
    established: u32,
) -> Result<bool> {
    let Some(tracked) = conntrack.find(key)?.filter(|it| it.stage == Stage::Open) else {
        return Ok(false);
    };
    let is_stuck = |entry: &FastEntry| {
        let twin = twin_of(maps, entry)?;
        anyhow::Ok(twin.is_some_and(|twin| {
            entry.has_unacknowledged_data(&twin) || twin.has_unacknowledged_data(entry)
        }))
    };
    if is_stuck(entry)? {
        if tracked.timeout <= UNACKNOWLEDGED {
            return Ok(true);
        }
        conntrack.set_timeout(key, UNACKNOWLEDGED)?;
        // The acknowledgment may have come just now.
        if maps
            .fast
            .get(key)?
            .map_or(Ok(true), |entry| is_stuck(&entry))?
        {
            return Ok(true);
        }
    }
    // If conntrack last saw retransmissions, it goes on giving the connection only minutes.
    let remaining = established.saturating_sub(now.since(entry.seen_at) / 1000);
    if conntrack
        .find(key)?
        .is_some_and(|it| it.stage == Stage::Open && it.timeout < remaining / 2)
    {
        conntrack.set_timeout(key, remaining)?;
    }
    Ok(true)
}
