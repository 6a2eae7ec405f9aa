//! Netfilter's acceptance of a pod's flow, which the pod's next flows reuse under
//! `--fast-path=policy`.
//!
//! NetworkPolicy judges by addresses, protocol and destination port, and never by the source port.
//! So one flow of a [`Pair`] takes the kernel path as a *trial*. If netfilter judges it as new,
//! passes it with no change but the DNAT, and passes its answer, the pair has a [`Verdict`].

use bytemuck::{Pod, Zeroable};

use crate::{
    hop::NextHop,
    net::{Address, L4Addr, Tuple},
    node::Settings,
    time::Instant,
};

/// The table's last chain adds this to the priority of a forwarded packet that begins a plain
/// flow. TC cannot see conntrack, and a packet of an old flow must earn no verdict.
pub const STAMP: u32 = 0xa000_0000;
/// The same for a flow that has a helper, a connmark or another zone, and so earns none.
pub const STAMP_OF_OTHERS: u32 = 0x8000_0000;
/// The priority's bits that a stamp takes. They are a [hint](crate::hint)'s too.
pub const STAMP_MASK: u32 = crate::hint::MASK;

/// How long a verdict lasts, in milliseconds: a second, less the two ticks that a reading of the
/// clock can be behind.
pub const TERM: u32 = 980;

/// What flows must have in common to share a verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Pair {
    /// With no source port.
    original: Tuple,
    backend: Address,
    backend_port: u32,
    /// Where the client's packets come in.
    device: u32,
}

impl Pair {
    pub fn set(&mut self, device: u32, original: &Tuple, backend: &L4Addr) {
        self.original = *original;
        self.original.source_port = 0;
        (self.backend, self.backend_port) = (backend.address, backend.port.into());
        self.device = device;
    }

    pub fn digest(&self) -> u64 {
        let [high, low]: [u64; 2] = bytemuck::cast(self.backend);
        let rest = u64::from(self.device) << 16 | u64::from(self.backend_port);
        self.original.digest() ^ (high ^ low).rotate_left(7) ^ rest
    }
}

/// When a packet came in, and how things stood then.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Moment {
    at: Instant,
    routes: u32,
    pub rules: u16,
    padding: u16,
}

impl Moment {
    pub fn new(now: Instant, settings: &Settings) -> Self {
        Self {
            at: now,
            routes: settings.epochs.routes,
            rules: settings.clearance.epoch,
            padding: 0,
        }
    }

    /// Whether netfilter may be trusted to do now what it did then.
    pub fn holds(&self, now: Instant, settings: &Settings) -> bool {
        now.since(self.at) < TERM
            && self.routes == settings.epochs.routes
            && self.rules == settings.clearance.epoch
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Verdict {
    /// The key's digest, as in [`crate::fast::FastEntry::check`].
    pub check: u64,
    /// Of the trial's first packet.
    pub given: Moment,
    pub padding: u32,
    pub forward: NextHop,
    /// Not ready until the trial's answer has passed.
    pub reply: NextHop,
}

impl Verdict {
    pub fn may_be_reused(&self, now: Instant, settings: &Settings) -> bool {
        self.reply.is_ready != 0 && self.given.holds(now, settings)
    }
}

/// How often a client opens flows to one destination. A trial costs a little, so a client that
/// would seldom reuse its verdict gets none.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Pace {
    since: Instant,
    flows: u16,
    /// Tells apart the clients that have one place in the map.
    client: u16,
}

impl Pace {
    /// Counts a flow, and returns the number of those that came shortly before it.
    pub fn count(&mut self, client: u16, now: Instant) -> u32 {
        let age = now.since(self.since);
        if age >= TERM {
            self.flows = if age < 2 * TERM { self.flows / 2 } else { 0 };
            self.since = now;
        }
        // Brisk clients share the place, or each would keep the other from ever counting.
        if self.client != client && self.flows <= 1 {
            (self.client, self.flows, self.since) = (client, 0, now);
        }
        let earlier = self.flows;
        self.flows = earlier.saturating_add(1);
        earlier.into()
    }

    /// Whether so many `earlier` flows promise that the backend is picked again in time.
    pub fn is_brisk(earlier: u32, backends: u32) -> bool {
        earlier > backends / 4
    }
}

assert_size!(Pair = 64, Verdict = 88);

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u32) -> Instant {
        Instant { millis }
    }

    #[test]
    fn a_moment_holds_for_less_than_a_second_and_in_its_epochs_alone() {
        let mut settings = Settings::zeroed();
        let moment = Moment::new(at(5), &settings);
        settings.epochs.services += 1;
        assert!(moment.holds(at(900), &settings) && !moment.holds(at(1000), &settings));
        let (mut rerouted, mut reruled) = (settings, settings);
        rerouted.epochs.routes += 1;
        reruled.clearance.epoch += 1;
        assert!(!moment.holds(at(6), &rerouted) && !moment.holds(at(6), &reruled));
    }

    #[test]
    fn only_a_client_that_comes_back_within_a_second_is_brisk() {
        let brisk_flows = |pause: u32, backends| {
            let mut pace = Pace::default();
            let flows = (1..=100).map(|flow| pace.count(1, at(10_000 + flow * pause)));
            flows.filter(|&it| Pace::is_brisk(it, backends)).count()
        };
        assert_eq!([brisk_flows(1500, 1), brisk_flows(100, 1)], [0, 99]);
        assert_eq!([brisk_flows(100, 100), brisk_flows(1, 100)], [0, 74]);
    }

    #[test]
    fn many_clients_that_each_come_once_are_not_one_that_is_brisk() {
        let mut pace = Pace::default();
        assert!((1..100).all(|client| pace.count(client, at(10_000)) == 0));
    }
}
