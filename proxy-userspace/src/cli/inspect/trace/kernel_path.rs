//! Turns conntrack's events and nflog's packets into the events that the programs report for their
//! own flows.

use std::{collections::HashMap, time::Instant};

use anyhow::Result;
use proxy_common::{
    counter::Counter,
    flow::{Phase, Sent},
    net::{L4Addr, Protocol, Tuple},
    observe::{Event, EventKind},
    service::ServiceId,
};

use super::failures::{self, Failure, Failures, Sighting};
use crate::{
    bpf::maps::Maps,
    cli::inspect::tracked::{self, Frontends},
    linux::{
        conntrack::{self, Change, Conntrack, Events},
        nflog::Log,
        nftables::Table,
    },
    nat,
};

/// The news of a flow's end can be lost, so all flows are forgotten when there are so many.
const MOST_FOLLOWED: usize = 1 << 20;

pub struct KernelPath {
    conntrack: Events,
    entries: Conntrack,
    log: Log,
    _table: Table,
    failures: Failures,
    /// Conntrack announces more steps than there are phases.
    phases: HashMap<Tuple, Phase>,
}

impl KernelPath {
    pub fn listen() -> Result<Self> {
        Ok(Self {
            conntrack: Events::subscribe()?,
            entries: Conntrack::open()?,
            log: Log::bind(nat::TRACE_LOG_GROUP)?,
            _table: failures::add_table()?,
            failures: Failures::default(),
            phases: HashMap::new(),
        })
    }

    /// Returns what has happened, without waiting. A flow's end comes before the refusal after it.
    ///
    /// A flow goes from the programs to netfilter, so `of_programs` is read last and told first.
    pub fn take(
        &mut self,
        maps: &Maps,
        of_programs: impl FnOnce() -> Result<Vec<Event>>,
    ) -> Result<Vec<Sighting>> {
        let (now, mut frontends) = (Instant::now(), Frontends::new(maps));
        let (logged, all_news) = (self.log.take()?, self.conntrack.take()?);
        let mut seen = Vec::new();
        for event in of_programs()? {
            if event.what == EventKind::CLOSED_PORT {
                seen.extend(self.failures.note_closed_port(&event.tuple));
                continue;
            }
            if event.what == EventKind::CLOSED
                && sent_by_backend(maps, &event.tuple)?.contains(Sent::ANYTHING)
            {
                self.failures.note_answer(&event.tuple);
            }
            seen.push(self.failures.follow(event, now));
        }
        for news in all_news {
            let (entry, service) = (&news.entry, frontends.service_of(&news.entry)?);
            if entry.is_answered && news.change == Change::Updated {
                self.failures.note_answer(&entry.original);
            }
            if service == ServiceId::NONE {
                self.phases.remove(&entry.original);
            } else if let Some(what) = self.follow(maps, &news)? {
                let event = Event {
                    tuple: entry.original,
                    backend: entry.reply.from(),
                    service,
                    what,
                    reason: 0,
                };
                seen.push(self.failures.follow(event, now));
            }
        }
        for (prefix, tuple) in logged {
            if let Some(&counter) = Counter::ALL.iter().find(|it| it.name() == prefix) {
                let event = Event {
                    tuple,
                    backend: L4Addr::default(),
                    service: frontends.service_at(tuple.to())?,
                    what: EventKind::STOPPED,
                    reason: counter as u16,
                };
                seen.push((event, None));
            } else if prefix == failures::ORIGINAL {
                let service = frontends.service_at(tuple.to())?;
                self.failures.note_original(tuple, service, now);
            } else {
                seen.extend(self.failures.note_logged(&prefix, &tuple));
            }
        }
        for (event, failure) in self.failures.overdue(now) {
            // The news that would have cleared it may have been lost in a flood.
            let entry = self.entries.find(&event.tuple)?;
            let still_holds = if failure == Some(Failure::Unanswered) {
                entry.is_none_or(|it| !it.is_answered)
                    && sent_by_backend(maps, &event.tuple)?.is_empty()
            } else {
                entry.is_none()
            };
            if still_holds {
                seen.push((event, failure));
            }
        }
        Ok(seen)
    }

    fn follow(&mut self, maps: &Maps, news: &conntrack::Event) -> Result<Option<EventKind>> {
        let (key, phase) = (news.entry.original, tracked::phase(&news.entry));
        if self.phases.len() >= MOST_FOLLOWED {
            self.phases.clear();
        }
        Ok(match news.change {
            Change::Created => {
                self.phases.insert(key, phase);
                // The programs have told of a flow that they relay, or that the agent exports.
                let is_told = news.was_requested
                    || maps
                        .flows
                        .find(&key)?
                        .is_some_and(|it| it.is_unknown_to_conntrack());
                (!is_told).then_some(EventKind::OPENED)
            }
            Change::Updated if news.was_requested => None,
            Change::Updated => match (self.phases.get(&key).copied(), phase) {
                (Some(Phase::Opening), Phase::Open) => {
                    self.phases.insert(key, phase);
                    Some(EventKind::ANSWERED)
                }
                (before, Phase::Closed) if before != Some(phase) => {
                    self.phases.insert(key, phase);
                    Some(EventKind::CLOSED)
                }
                _ => None,
            },
            Change::Destroyed => {
                let before = self.phases.remove(&key);
                if key.protocol == Protocol::UDP {
                    let is_swept = news.was_requested
                        && !maps.keeps_flow(&key.to(), &news.entry.reply.from())?;
                    is_swept.then_some(EventKind::RESELECTED)
                } else {
                    // Conntrack destroys a connection at once if a reset is its first answer.
                    let is_news =
                        !news.was_requested && before.is_some_and(|it| it != Phase::Closed);
                    is_news.then_some(EventKind::CLOSED)
                }
            }
        })
    }
}

/// As the programs' record of the flow has it, if there is one.
fn sent_by_backend(maps: &Maps, key: &Tuple) -> Result<Sent> {
    Ok(maps.flows.find(key)?.unwrap_or_default().reply.sent)
}
