//! Promotes a flow to the fast path, if conntrack applies only the NAT that the programs have seen.

use anyhow::Result;
use proxy_common::{
    fast::{Decision, Standing},
    net::{Protocol, Tuple},
    node::FastPath,
    service::{ServiceId, Target},
};

use crate::{
    bpf::{
        self,
        maps::Maps,
        programs::{PROMOTE, Runner},
    },
    linux::conntrack::{Conntrack, Entry, Stage},
};

/// How long conntrack keeps a connection that is closing, in seconds.
const CLOSING_TIMEOUT: u32 = 120;

pub fn promote(
    maps: &Maps,
    conntrack: &mut Conntrack,
    runner: &mut Runner,
    key: &Tuple,
) -> Result<()> {
    let Some(asker) = maps
        .fast
        .get(key)?
        .filter(|entry| entry.standing == Standing::ASKED)
    else {
        return Ok(());
    };
    let settings = maps.settings()?;
    let (keys, is_tcp) = ([*key, asker.twin_key()], key.protocol == Protocol::TCP);
    let takes_one_way =
        !is_tcp && (settings.fast_path == FastPath::ALL || settings.clearance.is_held(bpf::now()?));
    let entry = conntrack
        .find(key)?
        .filter(|it| may_be_skipped(it, key, &asker.translated, takes_one_way));
    let service = entry.map(|entry| service_of(maps, &entry)).transpose()?;
    let Some((entry, service)) = entry.zip(service.flatten()) else {
        let refusal = Decision {
            keys,
            standing: Standing::BARRED,
            ..Decision::default()
        };
        return decide(runner, &refusal);
    };
    if is_tcp {
        conntrack.make_liberal(key)?;
    }
    let promotion = Decision {
        keys: [entry.original, entry.reply],
        service,
        standing: Standing::PROMOTED,
        is_one_way: (!entry.is_answered).into(),
        ..Decision::default()
    };
    decide(runner, &promotion)?;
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

fn decide(runner: &mut Runner, decision: &Decision) -> Result<()> {
    let frame = [
        &[0; Decision::OFFSET as usize],
        bytemuck::bytes_of(decision),
    ]
    .concat();
    runner.run(PROMOTE, &frame, None)
}
