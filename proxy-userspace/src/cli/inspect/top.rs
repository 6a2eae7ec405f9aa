//! `sluice top`: connections, packets and drops by Service, at an interval.
//!
//! The programs count what skips netfilter, and [`KernelPath`] counts the rest.

mod kernel_path;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    io::{self, IsTerminal as _, Write},
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::{Args, value_parser};
use proxy_common::{
    observe::{Lease, ServiceStats},
    service::ServiceId,
};
use serde::Serialize;

use self::kernel_path::KernelPath;
use super::{
    Names, ServiceFilter, full_name,
    listener::Listener,
    output::{self, Format, Output, Row},
    tracked,
};
use crate::bpf::{maps::Maps, table::Table};

/// On a terminal, where more would scroll the busiest away.
const MOST_ROWS: usize = 20;
/// Between two looks at the dropped packets, of which the socket holds thousands.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    filter: ServiceFilter,
    /// Seconds between two tables
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=3600))]
    interval: u16,
    /// Stop after so many tables
    #[arg(long, short)]
    count: Option<u64>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Frame {
    seconds: f64,
    services: Vec<Activity>,
}

/// All but `live` count what has happened since the last frame.
#[derive(Default, Serialize)]
struct Activity {
    service: String,
    live: u64,
    opened: u64,
    packets: u64,
    bytes: u64,
    drops: u64,
    #[serde(skip)]
    seconds: f64,
}

type Tallies = HashMap<ServiceId, [u64; 4]>;

pub fn print(maps: &Maps, options: &Options, out: &mut dyn Write) -> Result<()> {
    let map = Table::<ServiceId, [u64; 4]>::open("tallies")?;
    let listener = Listener::start(Lease::TOP)?;
    let mut kernel_path = KernelPath::start()?;
    let (mut before, mut since) = (map.entries::<Tallies>()?, Instant::now());
    for _ in 0..options.count.unwrap_or(u64::MAX) {
        let end = Instant::now() + Duration::from_secs(options.interval.into());
        while Instant::now() < end {
            let is_busy = kernel_path.note_drops(maps)?;
            listener.wait(if is_busy { Duration::ZERO } else { PAUSE })?;
        }
        let (now, seconds) = (map.entries::<Tallies>()?, since.elapsed().as_secs_f64());
        since = Instant::now();
        let gained = |(id, now)| (id, bytemuck::cast(gain(before.get(&id), &now)));
        let mut gains = now.clone().into_iter().map(gained).collect();
        kernel_path.add_gains(maps, &mut gains)?;
        before = now;
        // The agent may have replaced a map with a larger one.
        let mut services = activity(&Maps::open()?, &options.filter, &gains, seconds)?;
        match options.output.format {
            Format::Json => output::json_line(&Frame { seconds, services }, out)?,
            Format::Table if io::stdout().is_terminal() && options.count.is_none() => {
                services.truncate(MOST_ROWS);
                write!(out, "\x1b[H\x1b[2J")?;
                output::table(&services, out)?;
            }
            Format::Table => {
                output::table(&services, out)?;
                writeln!(out)?;
            }
        }
    }
    Ok(())
}

/// A count that has fallen has started anew.
fn gain<const N: usize>(before: Option<&[u64; N]>, now: &[u64; N]) -> [u64; N] {
    let before = before.unwrap_or(&[0; N]);
    std::array::from_fn(|field| now[field].checked_sub(before[field]).unwrap_or(now[field]))
}

/// The busiest first.
fn activity(
    maps: &Maps,
    filter: &ServiceFilter,
    gains: &HashMap<ServiceId, ServiceStats>,
    seconds: f64,
) -> Result<Vec<Activity>> {
    let mut live = HashMap::new();
    for (member, count) in tracked::live_by_backend(maps)? {
        *live.entry(member.service).or_default() += count;
    }
    let mut names: Names = maps.service_names.entries()?;
    names.retain(|_, name| filter.admits(Some(name)));
    let known = names.iter().map(|(id, name)| (*id, full_name(name)));
    // Drops that are no Service's, such as for an unknown port.
    let nameless = filter
        .admits(None)
        .then(|| (ServiceId::NONE, String::new()));

    let mut services = BTreeMap::<_, Activity>::new();
    for (id, service) in known.chain(nameless) {
        let gained = gains.get(&id).copied().unwrap_or_default();
        let live = live.get(&id).copied().unwrap_or(0);
        if live + gained.flows + gained.packets + gained.drops > 0 {
            let row = services.entry(service).or_default();
            row.live += live;
            row.opened += gained.flows;
            row.packets += gained.packets;
            row.bytes += gained.bytes;
            row.drops += gained.drops;
        }
    }
    let complete = |(service, row)| Activity {
        service,
        seconds,
        ..row
    };
    let mut rows: Vec<_> = services.into_iter().map(complete).collect();
    rows.sort_by_key(|row| Reverse((row.packets + row.drops, row.live)));
    Ok(rows)
}

impl Row for Activity {
    const HEADINGS: &[&str] = &[
        "SERVICE",
        "LIVE",
        "OPENED/S",
        "PACKETS/S",
        "BYTES/S",
        "DROPS/S",
    ];

    #[expect(clippy::cast_precision_loss, reason = "a rate has few digits")]
    fn cells(&self) -> Vec<String> {
        let rates = [self.opened, self.packets, self.bytes, self.drops]
            .map(|count| format!("{:.1}", count as f64 / self.seconds));
        [&[self.service.clone(), self.live.to_string()], &rates[..]].concat()
    }
}
