//! A line for each backend that is passed over, and another when that ends.

use std::{
    collections::BTreeMap,
    io::Write,
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use proxy_common::{net::L4Addr, service::BackendKey};
use serde::Serialize;

use super::Options;
use crate::{
    bpf::maps::Maps,
    cli::inspect::{
        backends::{PassedOver, in_effect},
        full_name,
        output::{self, Format, Tone, printable},
    },
    model::with_port,
};

const SHORTEST_REST: Duration = Duration::from_millis(250);
const REST_PER_LOOK: u32 = 20;

#[derive(Default)]
pub struct Watcher {
    known: BTreeMap<BackendKey, PassedOver>,
    next_look: Option<Instant>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Line {
    time: Timestamp,
    event: &'static str,
    reason: Option<&'static str>,
    since: Option<Timestamp>,
    service: String,
    port_name: String,
    protocol: String,
    backend: SocketAddr,
}

impl Watcher {
    /// The first call returns those that are passed over already.
    pub fn take(&mut self, maps: &Maps, options: &Options) -> Result<Vec<Line>> {
        let (start, mut current) = (Instant::now(), BTreeMap::new());
        if options.drops || self.next_look.is_some_and(|next| start < next) {
            return Ok(Vec::new());
        }
        maps.endpoints.scan(|key, member| {
            current.extend(PassedOver::of(in_effect(*member)).map(|it| (*key, it)));
            Ok(())
        })?;
        self.next_look = Some(start + SHORTEST_REST.max(start.elapsed() * REST_PER_LOOK));
        let former = mem::replace(&mut self.known, current);
        let begun = self
            .known
            .iter()
            .filter(|(key, _)| !former.contains_key(key));
        let ended = former.keys().filter(|key| !self.known.contains_key(key));
        let mut lines = Vec::new();
        for (key, why) in begun
            .map(|(key, it)| (key, Some(it)))
            .chain(ended.map(|key| (key, None)))
        {
            let Some(name) = maps.service_names.get(&key.service)? else {
                continue;
            };
            let backend = L4Addr::new(key.address, key.port, name.protocol);
            let has_left =
                why.is_none() && !maps.endpoints.get(key)?.is_some_and(|it| it.keeps_flows());
            if !has_left && options.filter.admits(Some(&name), &[backend]) {
                lines.push(Line {
                    time: Timestamp::now(),
                    event: why.map_or("restored", |_| "skipped"),
                    reason: why.map(|it| it.cause),
                    since: why.map(|it| it.since),
                    service: full_name(&name),
                    port_name: name.port_name.as_str().to_owned(),
                    protocol: name.protocol.to_string(),
                    backend: backend.addr(),
                });
            }
        }
        Ok(lines)
    }
}

impl Line {
    pub fn print(&self, format: Format, out: &mut dyn Write) -> Result<()> {
        if format == Format::Json {
            return output::json_line(self, out);
        }
        let (tone, ending) = match self.reason.zip(self.since) {
            Some((cause, since)) => (Tone::Bad, format!(" {}", PassedOver { since, cause })),
            None => (Tone::Good, String::new()),
        };
        Ok(writeln!(
            out,
            "{} {} {} {} {}{ending}",
            self.time.strftime("%H:%M:%S%.3f"),
            tone.paint(&format!("{:<8}", self.event)),
            printable(&with_port(&self.service, &self.port_name)),
            self.protocol,
            self.backend,
        )?)
    }
}
