//! Promotes a flow to the fast path, if conntrack applies only the NAT that the programs have seen.

use anyhow::Result;
use proxy_common::{
    fast::{FastEntry, Standing},
    net::{Protocol, Tuple},
    node::FastPath,
    service::{ServiceId, Target},
    time::Instant,
};

use crate::{
    bpf::{self, maps::Maps},
    linux::conntrack::{Conntrack, Entry, Stage},
};

/// How long conntrack keeps a connection that is closing, in seconds.
const CLOSING_TIMEOUT: u32 = 120;

pub fn promote(maps: &Maps, conntrack: &mut Conntrack, key: &Tuple) -> Result<()> {
    let Some(asker) = maps
        .fast
        .get(key)?
        .filter(|entry| entry.standing == Standing::ASKED)
    else {
        return Ok(());
    };
    let settings = maps.settings()?;
    let (keys, is_tcp) = ([*key, asker.twin_key()], key.protocol == Protocol::TCP);
    let takes_one_way = settings.fast_path == FastPath::ALL && !is_tcp;
    let entry = conntrack
        .find(key)?
        .filter(|it| may_be_skipped(it, key, &asker.translated, takes_one_way));
    let Some(service) = entry
        .map(|entry| service_of(maps, &entry))
        .transpose()?
        .flatten()
    else {
        return change(maps, &keys, |entry, now| entry.stand(Standing::BARRED, now));
    };
    if is_tcp {
        conntrack.make_liberal(key)?;
    }
    let reply = entry.map(|entry| entry.reply);
    change(maps, &keys, |entry, now| {
        (entry.service, entry.is_liberal) = (service, is_tcp.into());
        entry.leads = (Some(entry.twin_key()) == reply).into();
        if entry.standing != Standing::BARRED {
            entry.stand(Standing::PROMOTED, now);
        }
    })?;
    // Only now does conntrack see no more segments that it could follow.
    if is_tcp {
        conntrack.forget_window(key, settings.timeouts.established / 1000)?;
        // A connection that has closed meanwhile must not keep that timeout.
        if maps.fast.get(key)?.is_none()
            && conntrack
                .find(key)?
                .is_some_and(|it| it.stage != Stage::Open)
        {
            conntrack.set_timeout(key, CLOSING_TIMEOUT)?;
        }
    }
    Ok(())
}

/// Whether conntrack gives the packets with the tuple `key` the tuple `translated`, and no more.
fn may_be_skipped(entry: &Entry, key: &Tuple, translated: &Tuple, takes_one_way: bool) -> bool {
    let sides = [*key, translated.reversed()];
    (sides == [entry.original, entry.reply] || sides == [entry.reply, entry.original])
        && (entry.stage == Stage::Open || takes_one_way)
        && !entry.needs_every_packet
}

/// Returns `None` for a flow that is neither for a frontend, nor for an endpoint on this node.
fn service_of(maps: &Maps, entry: &Entry) -> Result<Option<ServiceId>> {
    if entry.is_redirected()
        && let Some(frontend) = maps.frontend(&entry.original.to())?
    {
        return Ok(Some(frontend.service));
    }
    let target = maps.targets.get(&entry.reply.from())?.unwrap_or_default();
    Ok(target
        .contains(Target::ON_THIS_NODE)
        .then_some(ServiceId::NONE))
}

/// Changes an entry and its twin, as far as they are still there and still each other's.
fn change(maps: &Maps, keys: &[Tuple; 2], change: impl Fn(&mut FastEntry, Instant)) -> Result<()> {
    let now = bpf::now()?;
    for (key, twin_key) in keys.iter().zip(keys.iter().rev()) {
        if let Some(mut entry) = maps
            .fast
            .get(key)?
            .filter(|entry| entry.twin_key() == *twin_key)
        {
            change(&mut entry, now);
            maps.fast.replace(key, entry)?;
        }
    }
    Ok(())
}
