//! What is known of one backend, and whether that is enough to pass it over. It reads no clock.
//!
//! Unanswered flows only raise a suspicion: their client may be barred, or expect no answer. An
//! unanswered probe proves little too, since NetworkPolicy may bar the node. So it takes both, and
//! a reason to believe that an answer was due. An answer to any client clears the backend.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use proxy_common::net::{Address, Protocol};

use crate::model::silence::Silence;

/// A flow may go unanswered for this long.
const GRACE: Duration = Duration::from_millis(200);
/// A slow backend may take this long over a UDP query. TCP's first answer is the kernel's.
pub const SLOWEST: Duration = Duration::from_millis(3500);
/// A suspicion lapses when nobody has asked for this long.
const SUSPICION_LASTS: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Between answered probes, where they are the only sign of life that this node can get.
const PAUSE_UNSEEN: Duration = Duration::from_millis(400);
/// A backend is probed this often, to know whether the probe reaches it.
const CHECK_EVERY: Duration = Duration::from_mins(1);
/// After this time with no answer to it, a policy may have barred the probe.
const TRUST_LASTS: Duration = Duration::from_mins(2);
/// A verdict is tested with real flows after this time, since a new policy may have barred the probe.
const HOLD: Duration = Duration::from_mins(1);
/// The same, where real flows are the only way to find that the backend is back.
const HOLD_BY_COMPARISON: Duration = Duration::from_secs(9);
/// A healthy backend misses so many of the answered flows once in ten million times.
const MISSED: f64 = 16.0;
/// For one that has not answered since its last verdict.
const MISSED_AGAIN: f64 = 4.0;
const MOST_CLIENTS: usize = 16;
const MOST_STRANGERS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub client: Address,
    /// It came at this time or later.
    pub after: Instant,
    pub is_late: bool,
}

pub struct Case {
    protocol: Protocol,
    asked_at: Instant,
    heard_at: Option<Instant>,
    prompt_at: Option<Instant>,
    /// Whether all of its recent answers were late.
    is_slow: bool,
    /// The last that it has answered.
    clients: Vec<Address>,
    /// The other clients that have been witnesses in this suspicion.
    strangers: Vec<Address>,
    suspect_since: Option<Instant>,
    /// The flows that it should have answered since then, to judge by the other backends.
    missed: f64,
    /// When those came to be enough.
    outdone_at: Option<Instant>,
    /// When it answered a probe, unless it has since then answered flows alone.
    trusted_at: Option<Instant>,
    probed_at: Option<Instant>,
    is_probing: bool,
    /// When a probe last went unanswered, with no sign of life since its start.
    silent_at: Option<Instant>,
    next_probe: Instant,
    pause: Duration,
    /// The date of the first verdict since its last sign of life.
    since: Option<u32>,
    /// With the time at which it lapses.
    verdict: Option<(Silence, Instant)>,
}

impl Case {
    pub fn new(protocol: Protocol, now: Instant) -> Self {
        Self {
            protocol,
            asked_at: now,
            heard_at: None,
            prompt_at: None,
            is_slow: false,
            clients: Vec::new(),
            strangers: Vec::new(),
            suspect_since: None,
            missed: 0.0,
            outdone_at: None,
            trusted_at: None,
            probed_at: None,
            is_probing: false,
            silent_at: None,
            next_probe: now,
            pause: FIRST_PAUSE,
            since: None,
            verdict: None,
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.suspect_since.is_some() || self.verdict.is_some()
    }

    /// For a flow that has had no answer so far.
    pub fn ask(&mut self, now: Instant) {
        self.asked_at = now;
        self.suspect_since.get_or_insert(now);
    }

    /// For a flow whose answer this node will not see.
    pub fn ask_unseen(&mut self, now: Instant) {
        self.ask(now);
        if self.trusted_at >= self.probed_at {
            self.next_probe = (self.trusted_at).map_or(self.next_probe, |it| it + PAUSE_UNSEEN);
            self.pause = FIRST_PAUSE;
        }
    }

    pub fn hear(&mut self, answer: Answer, now: Instant) {
        self.clear();
        (self.heard_at, self.pause) = (self.heard_at.max(Some(answer.after)), FIRST_PAUSE);
        self.next_probe = self.next_probe.min(now);
        if !answer.is_late {
            self.prompt_at = Some(now);
        }
        self.is_slow = self.prompt_at.is_none_or(|it| now > it + SUSPICION_LASTS);
        self.clients.retain(|it| *it != answer.client);
        self.clients.truncate(MOST_CLIENTS - 1);
        self.clients.insert(0, answer.client);
    }

    /// Whether another backend's answer to this client counts against this one. A policy may bar a
    /// client from this backend alone. So a stranger counts once, and only where there are many.
    pub fn admits_witness(&mut self, client: &Address) -> bool {
        if self.clients.is_empty() || self.clients.contains(client) {
            return true;
        }
        let is_new = self.clients.len() == MOST_CLIENTS
            && self.strangers.len() < MOST_STRANGERS
            && !self.strangers.contains(client);
        self.strangers.extend(is_new.then_some(*client));
        is_new
    }

    /// Whether it is passed over, but its open flows are the only way to find that it is just slow.
    pub fn may_yet_answer(&self, now: Instant) -> bool {
        self.verdict.is_some_and(|(silence, lapse)| {
            silence.by_comparison && now + HOLD_BY_COMPARISON < lapse + self.slowest()
        })
    }

    /// Whether the probe would reach the backend if that lived.
    pub fn trusts_probe(&self, now: Instant) -> bool {
        self.trusted_at.is_some_and(|it| now < it + TRUST_LASTS)
    }

    fn slowest(&self) -> Duration {
        SLOWEST * u32::from(self.protocol == Protocol::UDP)
    }

    pub fn compare(&mut self, fair_share: f64) {
        self.missed += fair_share;
    }

    fn clear(&mut self) {
        self.drop_suspicion();
        (self.silent_at, self.since) = (None, None);
    }

    fn drop_suspicion(&mut self) {
        (self.suspect_since, self.missed, self.verdict) = (None, 0.0, None);
        (self.outdone_at, self.strangers) = (None, Vec::new());
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.suspect_since.is_some_and(|since| now >= since + GRACE)
    }

    /// Returns whether a probe is due. If so, its outcome must follow.
    pub fn begin_probe(&mut self, now: Instant, checks_idle: bool) -> bool {
        let needed_at = if checks_idle { now } else { self.asked_at };
        let needs_check = (self.probed_at).is_none_or(|last| needed_at >= last + CHECK_EVERY);
        let is_due = !self.is_probing
            && now >= self.next_probe
            && (needs_check || self.verdict.is_some() || self.is_overdue(now));
        if is_due {
            (self.is_probing, self.probed_at) = (true, Some(now));
        }
        is_due
    }

    pub fn end_probe(&mut self, is_answered: Option<bool>, now: Instant) {
        self.is_probing = false;
        self.next_probe = now + self.pause;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        match is_answered {
            Some(true) => {
                self.clear();
                self.trusted_at = Some(now);
            }
            // An answer just after the probe's start may have been the backend's last.
            Some(false) if self.heard_at > self.probed_at.map(|start| start + GRACE) => {
                self.trusted_at = None;
            }
            Some(false) if self.heard_at > self.probed_at => {}
            Some(false) => self.silent_at = Some(now),
            None => {}
        }
    }

    /// `date` is in seconds since 1970.
    pub fn decide(&mut self, now: Instant, date: u32) -> Option<Silence> {
        let lapse = self
            .verdict
            .map_or(self.asked_at + SUSPICION_LASTS, |it| it.1);
        if now >= lapse {
            // Kubernetes would have removed a dead one by now, so a new policy may bar the probe.
            self.trusted_at = self.trusted_at.filter(|_| self.verdict.is_none());
            self.drop_suspicion();
        }
        let is_silent = (self.silent_at).is_some_and(|it| now < it + 2 * LONGEST_PAUSE);
        let enough = self.since.map_or(MISSED, |_| MISSED_AGAIN);
        if self.missed >= enough {
            self.outdone_at.get_or_insert(now);
        }
        let trusts_probe = self.trusts_probe(now);
        // With no probe to go by, only time tells a slow backend from a dead one.
        let (start, may_be_slow) = if trusts_probe {
            (self.suspect_since, self.is_slow)
        } else {
            (self.outdone_at, self.since.is_none())
        };
        let is_proven = start.is_some_and(|it| now >= it + self.slowest() * may_be_slow.into());
        if self.verdict.is_none() && self.is_overdue(now) && is_silent && is_proven {
            let silence = Silence {
                since: *self.since.get_or_insert(date),
                by_comparison: !trusts_probe,
            };
            let hold = if trusts_probe {
                HOLD
            } else {
                HOLD_BY_COMPARISON
            };
            self.verdict = Some((silence, now + hold));
        }
        self.verdict.map(|(silence, _)| silence)
    }
}
