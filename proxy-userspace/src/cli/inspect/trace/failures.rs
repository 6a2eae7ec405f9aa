//! Tells apart three ways in which a flow that has a backend can fail.
//!
//! Conntrack announces a flow only once its first packet has passed the firewall. So a table, which
//! goes when this process does, logs that packet on its way through the node.

use std::{
    collections::HashMap,
    process,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{
    net::{Family, L4Addr, Protocol, Tuple},
    observe::{Event, EventKind},
    service::ServiceId,
};

use crate::{
    linux::nftables::{Chain, Contents, Field, Hook, Rule, Table, status},
    nat::TRACE_LOG_GROUP,
};

/// A firewall may queue a packet for a process to judge.
const FOR_THE_FIREWALL: Duration = Duration::from_secs(1);
/// It allows for one lost SYN.
const FOR_AN_ANSWER: Duration = Duration::from_secs(3);
/// Past so many flows that wait, new ones are not followed.
const MOST_FOLLOWED: usize = 1 << 18;

/// The prefixes in the log: of a first packet before DNAT, after DNAT and after the firewall, and
/// of the ICMP error for a closed port.
pub const ORIGINAL: &str = "original";
const TRANSLATED: &str = "translated";
const PASSED: &str = "passed";
const CLOSED_PORT: &str = "closed_port";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The first packet got a backend, and then did not get through this node.
    DroppedHere,
    /// The first answer was a reset, or an ICMP error for a closed port.
    Rejected,
    Unanswered,
}

/// An event, and the failure that it stands for in the place of its own kind.
pub type Sighting = (Event, Option<Failure>);

#[derive(Default)]
pub struct Failures {
    /// The first packets that are within netfilter, by their source.
    within: HashMap<L4Addr, (Instant, Event)>,
    unanswered: HashMap<Tuple, (Instant, Event)>,
}

impl Failures {
    pub fn note_original(&mut self, tuple: Tuple, service: ServiceId, now: Instant) {
        if service != ServiceId::NONE && self.within.len() < MOST_FOLLOWED {
            let event = Event {
                tuple,
                service,
                ..Event::default()
            };
            let (_, latest) = self.within.entry(tuple.from()).or_insert((now, event));
            *latest = event;
        }
    }

    pub fn note_logged(&mut self, prefix: &str, tuple: &Tuple) -> Option<Sighting> {
        match prefix {
            TRANSLATED => self.within.get_mut(&tuple.from())?.1.backend = tuple.to(),
            PASSED => _ = self.within.remove(&tuple.from()),
            CLOSED_PORT => return self.note_closed_port(tuple),
            _ => {}
        }
        None
    }

    pub fn note_closed_port(&mut self, tuple: &Tuple) -> Option<Sighting> {
        // For TCP, such an error comes from a firewall and not from the backend.
        (tuple.protocol == Protocol::UDP).then_some(())?;
        let (_, event) = self.unanswered.remove(tuple)?;
        Some((event, Some(Failure::Rejected)))
    }

    /// For a handshake that the client does not complete.
    pub fn note_answer(&mut self, tuple: &Tuple) {
        self.unanswered.remove(tuple);
    }

    pub fn follow(&mut self, event: Event, now: Instant) -> Sighting {
        let was_unanswered = self.unanswered.remove(&event.tuple).is_some();
        if event.what == EventKind::OPENED && self.unanswered.len() < MOST_FOLLOWED {
            self.unanswered.insert(event.tuple, (now, event));
        }
        let is_rejected = was_unanswered && event.what == EventKind::CLOSED;
        (event, is_rejected.then_some(Failure::Rejected))
    }

    /// The flows that have waited for too long. Sluice's own refusals never get a backend.
    pub fn overdue(&mut self, now: Instant) -> Vec<Sighting> {
        let dropped = (self.within)
            .extract_if(|_, (since, _)| now - *since >= FOR_THE_FIREWALL)
            .filter(|(_, (_, event))| event.backend != L4Addr::default())
            .map(|(_, (_, event))| (event, Some(Failure::DroppedHere)));
        let silent = (self.unanswered)
            .extract_if(|_, (since, _)| now - *since >= FOR_AN_ANSWER)
            .map(|(_, (_, event))| (event, Some(Failure::Unanswered)));
        dropped.chain(silent).collect()
    }
}

pub fn add_table() -> Result<Table> {
    let log = |rule: Rule, prefix| rule.log(TRACE_LOG_GROUP, prefix);
    let first = |nat, prefix| {
        let rule = Rule::new().has_bits(Field::Status, status::CONFIRMED | nat, nat);
        // A firewall's refusal of that packet has the same status.
        vec![log(rule.is(Field::Direction, &[0]), prefix)]
    };
    let closed_port =
        [(Family::V4, 1, [3, 3]), (Family::V6, 58, [1, 4])].map(|(family, number, kind)| {
            let (offset, length) = (0, 2);
            let rule = Rule::of(family)
                .protocol(Protocol { number })
                .is(Field::Transport { offset, length }, &kind);
            log(rule.has_any_bit(Field::Status, status::DNAT), CLOSED_PORT)
        });
    let mut contents = Contents::default();
    let mut add = |name: &str, hooks: [Hook; 2], priority, rules: Vec<Rule>| {
        for hook in hooks {
            let chain = Chain::filter(hook, priority, rules.clone());
            contents
                .chains
                .insert(format!("{name}{}", hook as u8), chain);
        }
    };
    // DNAT is at -100, and SNAT at 100. After that, an error quotes what the client has sent.
    let (entries, exits) = (
        [Hook::Prerouting, Hook::Output],
        [Hook::Input, Hook::Postrouting],
    );
    add(ORIGINAL, entries, -102, first(0, ORIGINAL));
    add(TRANSLATED, entries, -90, first(status::DNAT, TRANSLATED));
    add(PASSED, exits, 98, first(status::DNAT, PASSED));
    add(CLOSED_PORT, exits, 102, closed_port.into());
    Table::temporary(format!("sluice-trace-{}", process::id()).leak(), &contents)
}
