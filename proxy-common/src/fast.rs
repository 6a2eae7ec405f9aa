//! The fast path's cache: what netfilter was just seen to do with one direction of a flow.
//!
//! An entry is filed under the tuple that its packets come in with. Its *twin*, for the other
//! direction, is filed under the reverse of the tuple that they leave with. Conntrack has the flow
//! too, so an entry may be lost at any time.
//!
//! Every few seconds a packet goes through netfilter again, first the client's and then the
//! backend's. After a flush of conntrack, a reply that came first would begin a flow the wrong way
//! round. Where a segment of the backend's cannot wait its turn, the table drops it in that case.
//!
//! Netfilter judges each datagram of an unanswered flow as new. So such a flow is trusted as a
//! [verdict](crate::verdict) is: for a second, and while no rule can tell its datagrams apart.

use bytemuck::{Pod, Zeroable};

use crate::{
    hop::NextHop,
    net::{Protocol, Tuple},
    node::{Epochs, FastPath, Settings},
    segment::{Control, Segment, is_after},
    service::ServiceId,
    time::Instant,
    verdict,
};

/// How long a flow is trusted to pass netfilter as it last did. All spans are in milliseconds.
pub const TRUST: u32 = 5000;
/// A copy of a segment asks netfilter before that, so that a busy connection never changes paths.
const PROBE_AFTER: u32 = 3000;
/// The backend's direction waits a third longer, for the client's to ask first.
const PATIENCE: u32 = 3;
const PROBE_AGAIN_AFTER: u32 = 250;
/// A datagram cannot be copied harmlessly, so a real one asks, and keeps conntrack's entry alive.
/// The backend's direction then has its turn within [`TRUST`].
const UDP_TRUST: u32 = 3750;
/// Conntrack calls UDP a stream only if it sees a datagram after the flow's second second.
const YOUNG_UDP: u32 = 3000;
const YOUNG_UDP_TRUST: u32 = 100;

/// A flow has proved long after so many packets in one direction, and so much time.
const LONG_PACKETS: u32 = 8;
const LONG_SPAN: u32 = 50;
const ASK_AGAIN_AFTER: u32 = 1000;
const BARRED_FOR: u32 = 10_000;
/// An entry is barred once so many of its packets have gone into netfilter and not come out.
const MOST_MISSES: u8 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Standing(u8);

impl Standing {
    /// Its packets take the kernel path, and the egress program sees what becomes of them.
    pub const WATCHED: Self = Self(0);
    /// The agent has been asked to promote the flow.
    pub const ASKED: Self = Self(1);
    pub const PROMOTED: Self = Self(2);
    /// It stays on the kernel path for a while.
    pub const BARRED: Self = Self(3);
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct FastEntry {
    /// The key's digest. The kernel may hand a deleted entry's memory to a new one while a program
    /// still reads it. It overwrites this first, so a program that reads it last can tell.
    pub check: u64,
    /// The tuple that packets leave with. All zeros until one has been seen to.
    pub translated: Tuple,
    pub hop: NextHop,
    /// [`ServiceId::NONE`] until the flow is promoted, and on its backend's node.
    pub service: ServiceId,
    pub made_at: Instant,
    pub seen_at: Instant,
    /// When netfilter last passed a packet, and in which epochs.
    pub checked_at: Instant,
    pub epochs: Epochs,
    /// When the standing last changed, or a probe was last sent.
    pub moved_at: Instant,
    /// The sequence number after the last byte that was sent.
    pub end: u32,
    /// How far this side has acknowledged the other.
    pub acknowledged: u32,
    /// Where conntrack's idea of the window has stopped.
    pub anchor: u32,
    pub packets: u32,
    /// The twin's `packets`, as of this direction's last packet.
    pub twin_packets: u32,
    /// The link address that the packets are sent to.
    pub received_by: [u16; 3],
    pub standing: Standing,
    /// Not 0 once conntrack has been told to take any segment for one within the window.
    pub is_liberal: u8,
    /// Not 0 while a packet may still wait in a queue, which a later one must not overtake.
    pub is_queued: u8,
    /// For how many packets in a row the two directions have taken turns.
    pub turns: u8,
    pub misses: u8,
    /// Not 0 for the client's direction of a promoted flow.
    pub leads: u8,
    /// Not 0 once the client's direction has asked netfilter again, until this one has.
    pub is_summoned: u8,
    /// Not 0 if the flow had no answer when it was promoted.
    pub is_one_way: u8,
    /// The clearance's epoch when netfilter last passed a packet.
    pub rules: u16,
}

impl FastEntry {
    pub fn reset(&mut self, key: &Tuple, now: Instant) {
        *self = Self::default();
        self.check = key.digest();
        (self.made_at, self.seen_at, self.moved_at) = (now, now, now);
        self.is_queued = 1;
    }

    pub fn twin_key(&self) -> Tuple {
        self.translated.reversed()
    }

    /// Whether conntrack, once flushed, may see these segments first only because the client's have
    /// skipped it. They would leave untranslated, and the client would reset the connection.
    pub fn needs_the_client_first(&self, key: &Tuple) -> bool {
        self.is_liberal != 0 && self.leads == 0 && self.translated != *key
    }

    pub fn observe(&mut self, segment: &Segment, payload: u16, now: Instant) {
        let (end, is_first) = (
            segment.sequence.wrapping_add(payload.into()),
            self.packets == 0,
        );
        if is_first || is_after(end, self.end) {
            self.end = end;
        }
        let acknowledges = segment.control.contains(Control::ACK);
        if acknowledges && (is_first || is_after(segment.acknowledgment, self.acknowledged)) {
            self.acknowledged = segment.acknowledgment;
        }
        if self.is_liberal == 0 {
            self.anchor = end;
        }
        self.packets = self.packets.wrapping_add(1).max(1);
        self.seen_at = now;
    }

    /// Whether what netfilter last did may be repeated.
    #[inline(always)]
    pub fn is_current(&self, protocol: Protocol, now: Instant, settings: &Settings) -> bool {
        let Settings {
            epochs, timeouts, ..
        } = settings;
        let trust = match protocol {
            Protocol::TCP => TRUST,
            // The sweeper may have deleted the flow from conntrack.
            _ if self.epochs.services != epochs.services => 0,
            _ if now.since(self.made_at) < YOUNG_UDP => self.in_its_turn(YOUNG_UDP_TRUST),
            _ => self.in_its_turn(UDP_TRUST.min(timeouts.udp.min(timeouts.udp_stream) / 4)),
        };
        let age = now.since(self.checked_at);
        self.hop.is_ready != 0
            && self.epochs.routes == epochs.routes
            && age < trust
            && (!self.needs_clearance(settings)
                || age < verdict::TERM
                    && self.rules == settings.clearance.epoch
                    && settings.clearance.is_held(now))
    }

    fn needs_clearance(&self, settings: &Settings) -> bool {
        self.is_one_way != 0 && settings.fast_path != FastPath::ALL
    }

    /// Such a flow must ask the agent anew, since it may have been answered by now.
    pub fn demote_without_clearance(&mut self, now: Instant, settings: &Settings) {
        if self.needs_clearance(settings) && !settings.clearance.is_held(now) {
            self.stand(Standing::WATCHED, now);
            self.is_one_way = 0;
        }
    }

    fn in_its_turn(&self, span: u32) -> u32 {
        match (self.leads, self.is_summoned) {
            (0, 0) => span + span / PATIENCE,
            (0, _) => 0,
            _ => span,
        }
    }

    pub fn is_probe_due(&self, protocol: Protocol, now: Instant) -> bool {
        protocol == Protocol::TCP
            && now.since(self.checked_at) >= self.in_its_turn(PROBE_AFTER)
            && now.since(self.moved_at) >= PROBE_AGAIN_AFTER
    }

    /// The sequence number for a probe. Within conntrack's window, it would have conntrack wait
    /// for an acknowledgment that never comes. Within the receiver's, a stray probe would be data.
    pub fn probe_sequence(&self) -> u32 {
        const FAR: u32 = 0x4800_0000;
        if is_after(self.end, self.anchor) {
            self.anchor.wrapping_sub(FAR)
        } else {
            self.anchor.wrapping_add(FAR)
        }
    }

    pub fn is_due_to_ask(&self, now: Instant) -> bool {
        let pause = match self.standing {
            Standing::WATCHED => LONG_SPAN,
            Standing::ASKED => ASK_AGAIN_AFTER,
            _ => return false,
        };
        self.packets >= LONG_PACKETS && now.since(self.moved_at) >= pause
    }

    /// Whether conntrack may have seen an answer. One may have come before there was an entry.
    pub fn may_be_answered(&self, twin: &Self, now: Instant) -> bool {
        twin.packets > 0 || now.since(self.moved_at) >= ASK_AGAIN_AFTER
    }

    pub fn stand(&mut self, standing: Standing, now: Instant) {
        (self.standing, self.moved_at, self.misses) = (standing, now, 0);
    }

    pub fn is_barred(&mut self, now: Instant) -> bool {
        if self.standing == Standing::BARRED && now.since(self.moved_at) >= BARRED_FOR {
            self.stand(Standing::WATCHED, now);
        }
        self.standing == Standing::BARRED
    }

    /// For a packet that goes into netfilter to be watched. Coming out, it takes that back.
    pub fn count_miss(&mut self, now: Instant) {
        self.misses = self.misses.saturating_add(1);
        if self.misses > MOST_MISSES {
            self.stand(Standing::BARRED, now);
        }
    }

    pub fn has_unacknowledged_data(&self, twin: &Self) -> bool {
        self.packets != 0 && twin.packets != 0 && is_after(self.end, twin.acknowledged)
    }

    /// Whether the receiver could heed a reset with this sequence number.
    pub fn could_be_reset_at(&self, sequence: u32, twin: &Self) -> bool {
        /// Allows for the packets that went by unobserved, such as fragments.
        const SLACK: u32 = 1 << 22;
        let in_flight = self
            .end
            .wrapping_sub(twin.acknowledged)
            .cast_signed()
            .max(0);
        let lowest = twin.acknowledged.wrapping_sub(SLACK);
        sequence.wrapping_sub(lowest) <= in_flight.cast_unsigned().saturating_add(2 * SLACK)
    }

    /// Before a packet is observed: whether all that went before it have left their queues.
    pub fn has_drained(&mut self, twin: &Self, protocol: Protocol, now: Instant) -> bool {
        const QUIET: u32 = 20;
        const TURNS: u8 = 4;
        let has_taken_turns = twin.packets.wrapping_sub(self.twin_packets) == 1;
        self.turns = if has_taken_turns {
            self.turns.saturating_add(1)
        } else {
            0
        };
        self.twin_packets = twin.packets;
        now.since(self.seen_at) >= QUIET
            || match protocol {
                Protocol::TCP => !self.has_unacknowledged_data(twin),
                _ => self.turns >= TURNS,
            }
    }
}

/// The agent's answer to a request for promotion. The `sluice_promote` program applies it in place,
/// since an entry that the agent read and wrote back would miss the packets in between.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Decision {
    /// The keys of the flow's two entries. If it is promoted, the client's direction comes first.
    pub keys: [Tuple; 2],
    pub service: ServiceId,
    pub standing: Standing,
    pub is_one_way: u8,
    pub padding: [u8; 2],
}

impl Decision {
    /// Where it lies in the frame of a test run: past an Ethernet header, and aligned.
    pub const OFFSET: u32 = 16;

    pub fn apply(&self, entry: &mut FastEntry, leads: bool, now: Instant) {
        if self.standing == Standing::PROMOTED {
            entry.is_liberal = (entry.translated.protocol == Protocol::TCP).into();
            (entry.service, entry.leads) = (self.service, leads.into());
            entry.is_one_way = self.is_one_way;
            if entry.standing == Standing::BARRED {
                return;
            }
        }
        entry.stand(self.standing, now);
    }
}

assert_size!(FastEntry = 144, Decision = 88);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{node::Clearance, time::Timeouts};

    fn having_sent(start: u32, bytes: u32, acknowledgment: u32) -> FastEntry {
        let mut entry = FastEntry::default();
        for sequence in [start, start.wrapping_add(bytes)] {
            let segment = Segment {
                sequence,
                acknowledgment,
                control: Control::ACK,
            };
            entry.observe(&segment, 0, Instant::default());
            entry.is_liberal = 1;
        }
        entry
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_probe_is_far_from_both_windows(anchor: u32, end: u32) {
            let probe = FastEntry { end, anchor, ..FastEntry::default() }.probe_sequence();
            let distance = |other: u32| probe.wrapping_sub(other).cast_signed().unsigned_abs();
            prop_assert!(distance(anchor) > 1 << 30 && distance(end) >= 0x3800_0000);
        }

        #[test]
        fn a_reset_counts_anywhere_in_flight_and_not_far_beyond(start: u32, bytes in 0..1_u32 << 29) {
            let (sender, receiver) = (having_sent(start, bytes, 0), having_sent(0, 0, start));
            let counts = |offset| sender.could_be_reset_at(start.wrapping_add(offset), &receiver);
            prop_assert_eq!([0, bytes / 2, bytes, 1 << 30, 3 << 30].map(counts), [true, true, true, false, false]);
            prop_assert_eq!(sender.has_unacknowledged_data(&receiver), bytes > 0);
        }
    }

    #[test]
    fn datagrams_ask_again_well_within_conntracks_timeout() {
        let after = |age| Instant {
            millis: YOUNG_UDP + age,
        };
        let checked_at = after(0);
        let mut entry = FastEntry {
            checked_at,
            ..FastEntry::default()
        };
        entry.hop.is_ready = 1;
        let trust = |timeout| {
            let mut settings = Settings::zeroed();
            (settings.timeouts.udp, settings.timeouts.udp_stream) = (30_000, timeout);
            (0..=TRUST).find(|&age| !entry.is_current(Protocol::UDP, after(age), &settings))
        };
        assert_eq!([120_000, 3000].map(trust), [Some(TRUST), Some(1000)]);
    }

    #[test]
    fn unanswered_datagrams_are_trusted_as_a_verdict_is() {
        let after = |age| Instant {
            millis: YOUNG_UDP + age,
        };
        let mut entry = FastEntry {
            checked_at: after(0),
            leads: 1,
            is_one_way: 1,
            ..FastEntry::default()
        };
        entry.hop.is_ready = 1;
        let trust = |change: fn(&mut Settings)| {
            (0..=TRUST).find(|&age| {
                let mut settings = Settings::zeroed();
                (settings.fast_path, settings.timeouts) = (FastPath::POLICY, Timeouts::default());
                settings.clearance.checked_at = after(age);
                change(&mut settings);
                !entry.is_current(Protocol::UDP, after(age), &settings)
            })
        };
        assert_eq!(trust(|_| {}), Some(verdict::TERM));
        assert_eq!(trust(|it| it.clearance.epoch += 1), Some(0));
        assert_eq!(trust(|it| it.clearance = Clearance::default()), Some(0));
        assert_eq!(trust(|it| it.fast_path = FastPath::ALL), Some(UDP_TRUST));
    }

    #[test]
    fn datagrams_have_drained_after_taking_turns_and_never_within_a_burst() {
        let (mut entry, mut twin, now) = Default::default();
        let mut after = |replies| {
            let FastEntry { packets, .. } = &mut twin;
            *packets += replies;
            FastEntry::has_drained(&mut entry, &twin, Protocol::UDP, now)
        };
        assert_eq!([1, 1, 1, 0, 1, 2, 1, 1, 1].map(&mut after), [false; 9]);
        assert!(after(1));
    }
}
