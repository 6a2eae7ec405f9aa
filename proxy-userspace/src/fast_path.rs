//! The agent's part in the fast path: all that the programs need done in conntrack.
//!
//! The programs ask through the `requests` ring buffer. While no agent runs, new flows stay on the
//! kernel path.

mod export;
mod promote;
mod resend;
pub mod rules;
mod survey;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use proxy_common::{
    flow::Role,
    net::Tuple,
    node::FastPath,
    request::{Ask, HeldFrame, Request},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{sleep, sleep_until},
};
use tracing::{debug, warn};

pub use self::export::export_all;
use self::survey::Survey;
use crate::{
    bpf::{maps::Maps, pins, programs::Runner},
    linux::conntrack::Conntrack,
};

/// After a batch of requests it rests for this many times as long as they took. That bounds its
/// share of a CPU, and the programs wake nobody while it rests.
const REST_PER_BATCH: u32 = 4;
const SHORTEST_REST: Duration = Duration::from_millis(2);
/// The most requests that are taken at once.
const BATCH: usize = 1024;
const RETRY: Duration = Duration::from_secs(1);

pub async fn run(maps: Arc<Maps>, level: FastPath, mut runner: Runner) -> Result<()> {
    let ring = RingBuf::try_from(Map::RingBuf(MapData::from_pin(
        pins::maps().join("requests"),
    )?))?;
    // SAFETY: The ring owns its descriptor, and is never replaced.
    let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
    let mut ring = ring.map_err(io::Error::from)?;
    let mut survey = Survey::new(level);
    let (mut conntrack, mut complaint) = (Conntrack::open()?, String::new());
    loop {
        let (mut requests, mut frames) = (Vec::<Request>::new(), Vec::<HeldFrame>::new());
        tokio::select! {
            ready = ring.readable_mut() => {
                let mut ready = ready?;
                while requests.len() < BATCH && let Some(request) = ready.get_inner_mut().next() {
                    requests.extend(bytemuck::try_pod_read_unaligned::<Request>(&request));
                    if let Ok(held) = bytemuck::try_pod_read_unaligned::<HeldFrame>(&request) {
                        requests.push(Request { tuple: held.key, ask: Ask::EXPORT });
                        frames.push(held);
                    }
                }
                if requests.len() < BATCH {
                    ready.clear_ready();
                }
            }
            () = sleep_until(survey.next_tick().into()) => {}
        }
        let start = Instant::now();
        let answered = answer(&maps, &mut conntrack, &mut runner, &requests);
        for held in &frames {
            if let Err(error) = resend::resend(&mut runner, held) {
                complain(&mut complaint, format!("a datagram is lost: {error:#}"));
            }
        }
        let rest = (start.elapsed() * REST_PER_BATCH).max(SHORTEST_REST);
        match answered.and(survey.tick(&maps, &mut conntrack)) {
            Ok(()) => sleep(rest).await,
            Err(error) => {
                complain(
                    &mut complaint,
                    format!("flows stay on the kernel path: {error:#}"),
                );
                sleep(RETRY).await;
                conntrack = Conntrack::open()?;
            }
        }
    }
}

/// Warns of each trouble once in a row.
fn complain(last: &mut String, complaint: String) {
    if *last == complaint {
        debug!("{complaint}");
    } else {
        warn!("{complaint}");
    }
    *last = complaint;
}

fn answer(
    maps: &Maps,
    conntrack: &mut Conntrack,
    runner: &mut Runner,
    requests: &[Request],
) -> Result<()> {
    let mut to_export = Vec::new();
    for Request { tuple, ask } in requests {
        match *ask {
            Ask::PROMOTE => promote::promote(maps, conntrack, runner, tuple)?,
            Ask::EXPORT => to_export.push(*tuple),
            Ask::FORGET => forget(maps, conntrack, tuple)?,
            _ => {}
        }
    }
    conntrack.flush()?;
    export::export(maps, conntrack, &to_export)
}

/// The entry would lead a later flow from the same port to a backend that may have gone.
fn forget(maps: &Maps, conntrack: &mut Conntrack, key: &Tuple) -> Result<()> {
    if let Some(entry) = conntrack.find(key)?
        && !entry.is_answered
        && maps
            .flows
            .find(key)?
            .is_some_and(|flow| flow.role == Role::RELAYED)
    {
        conntrack.delete(&entry)?;
    }
    Ok(())
}
