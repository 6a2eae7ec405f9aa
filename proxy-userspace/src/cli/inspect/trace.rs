//! `sluice trace`: a line for each flow that opens, fails, changes its backend or closes, and each
//! packet that is stopped.

mod failures;
mod kernel_path;
mod passed_over;

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    mem,
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use aya::maps::{Map, RingBuf};
use clap::Args;
use jiff::Timestamp;
use proxy_common::{
    counter::Counter,
    observe::{Event, EventKind, Lease},
};
use serde::Serialize;

use self::{
    failures::{Failure, Sighting},
    kernel_path::KernelPath,
};
use super::{
    Filter, full_name,
    listener::{Listener, open_map, pin},
    output::{self, Format, Output, Tone, printable},
};
use crate::{
    bpf::{maps::Maps, pins, table::Table},
    model::with_port,
};

/// The ring and the sockets each hold thousands of events, so this keeps up with 100,000 a second.
const PAUSE: Duration = Duration::from_millis(20);
/// Under a flood the ring is never empty, and the lease must be renewed all the same.
const MOST_AT_ONCE: usize = 4096;
const CONNTRACK_EVENTS: &str = "/proc/sys/net/netfilter/nf_conntrack_events";

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    filter: Filter,
    /// Only packets that are dropped or refused, and flows that a backend rejects
    #[arg(long)]
    drops: bool,
    /// Stop after so many events
    #[arg(long, short)]
    count: Option<u64>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    /// When it was read.
    time: Timestamp,
    event: &'static str,
    /// Most often the counter of a packet that was stopped.
    reason: Option<&'static str>,
    service: Option<String>,
    port_name: Option<String>,
    protocol: String,
    source: SocketAddr,
    destination: SocketAddr,
    backend: Option<SocketAddr>,
}

pub fn print(mut maps: Maps, options: &Options, out: &mut dyn Write) -> Result<()> {
    // The ring has one read position.
    let lock = File::open(pins::programs()).context("opening the pins")?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another `sluice trace` is running: stop it first"),
        other => other.context("locking the pins")?,
    }
    let mut ring = RingBuf::try_from(Map::RingBuf(open_map("events")?))?;
    // What the last listener has left.
    for _ in 0..MOST_AT_ONCE {
        ring.next();
    }
    let listener = Listener::start(Lease::TRACE)?;
    let mut kernel_path = KernelPath::listen()?;
    eprintln!("Listening; Ctrl-C stops.");
    if !options.drops && fs::read_to_string(CONNTRACK_EVENTS).is_ok_and(|it| it.trim() == "0") {
        eprintln!("Most flows will not show, because net.netfilter.nf_conntrack_events is 0.");
    }

    let mut left = options.count.unwrap_or(u64::MAX);
    let mut watcher = passed_over::Watcher::default();
    let mut endpoints = None;
    while left > 0 {
        // The agent puts a larger map in the place of a full one.
        let pinned = pin("endpoints");
        if pinned.is_some() && mem::replace(&mut endpoints, pinned) != pinned {
            maps.endpoints = Table::open("endpoints")?;
        }
        let maps = &maps;
        for (_, line) in (0..left).zip(watcher.take(maps, options)?) {
            line.print(options.output.format, out)?;
            left -= 1;
        }
        let events = kernel_path.take(maps, || {
            let mut events = Vec::<Event>::new();
            while events.len() < MOST_AT_ONCE
                && let Some(record) = ring.next()
            {
                let Ok(event) = bytemuck::try_pod_read_unaligned(&record) else {
                    bail!("the pinned programs are of another version of Sluice");
                };
                events.push(event);
            }
            Ok(events)
        })?;
        for event in &events {
            if left > 0
                && let Some(line) = line(maps, options, event)?
            {
                line.print(options.output, out)?;
                left -= 1;
            }
        }
        listener.wait(if events.is_empty() {
            PAUSE
        } else {
            Duration::ZERO
        })?;
    }
    Ok(())
}

fn line(maps: &Maps, options: &Options, (event, failure): &Sighting) -> Result<Option<Line>> {
    let is_stopped = event.what == EventKind::STOPPED;
    let name = maps.service_names.get(&event.service)?;
    let sockets = [event.tuple.from(), event.tuple.to(), event.backend];
    let sockets = &sockets[..if is_stopped { 2 } else { 3 }];
    let is_drop = is_stopped || failure.is_some_and(|it| it != Failure::Unanswered);
    if options.drops && !is_drop || !options.filter.admits(name.as_ref(), sockets) {
        return Ok(None);
    }
    let counter = Counter::from_index(event.reason.into()).filter(|_| is_stopped);
    let (what, reason) = match (failure, event.what) {
        (Some(Failure::DroppedHere), _) => ("dropped", Some("firewall_or_route")),
        (Some(Failure::Rejected), _) => ("rejected", Some("backend_port_closed")),
        (Some(Failure::Unanswered), _) => ("silent", Some("no_answer")),
        (None, EventKind::OPENED) => ("opened", None),
        (None, EventKind::ANSWERED) => ("answered", None),
        (None, EventKind::CLOSED) => ("closed", None),
        (None, EventKind::RESELECTED) => ("healed", None),
        (None, _) => (
            counter.map_or("dropped", output::outcome),
            counter.map(Counter::name),
        ),
    };
    Ok(Some(Line {
        time: Timestamp::now(),
        event: what,
        reason,
        service: name.as_ref().map(full_name),
        port_name: name.map(|name| name.port_name.as_str().to_owned()),
        protocol: event.tuple.protocol.to_string(),
        source: event.tuple.from().addr(),
        destination: event.tuple.to().addr(),
        backend: (!is_stopped).then(|| event.backend.addr()),
    }))
}

impl Line {
    fn print(&self, output: Output, out: &mut dyn Write) -> Result<()> {
        if output.format == Format::Json {
            return output::json_line(self, out);
        }
        let backend = self
            .backend
            .map(|it| format!(" -> {it}"))
            .unwrap_or_default();
        let (tone, ending) = match self.reason {
            None => (Tone::Good, backend),
            Some(reason) => (Tone::Bad, format!("{backend} {reason}")),
        };
        let (service, port) = (self.service.as_deref(), self.port_name.as_deref());
        let service = with_port(service.unwrap_or_default(), port.unwrap_or_default());
        Ok(writeln!(
            out,
            "{} {} {} {} {} -> {}{ending}",
            self.time.strftime("%H:%M:%S%.3f"),
            tone.paint(&format!("{:<8}", self.event)),
            printable(&service),
            self.protocol,
            self.source,
            self.destination,
        )?)
    }
}
