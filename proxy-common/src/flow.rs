//! The record of a flow that the programs track outside conntrack, and the rules by which it
//! changes and expires.
//!
//! Most flows have none. A record is filed under the flow's *key*, the tuple that the client sent.
//! If the programs translate the replies, a [`ReverseEntry`] leads from their tuple to the record,
//! unless that is a [young](crate::young) flow's.

mod in_use;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable, cast};

pub use self::in_use::InUse;
use crate::{
    hop::NextHop,
    net::{Address, L4Addr, Protocol, Tuple},
    node::{FastPath, PortRange, Settings},
    segment::{Control, Segment, is_after},
    service::ServiceId,
    time::{Instant, Timeouts},
    verdict,
};

/// How long a flow's backend and route are trusted without a look, in milliseconds.
pub const RECHECK_AFTER: u32 = 5000;
/// UDP that goes on for longer is a stream, not one exchange.
const STREAM_AFTER: u32 = 2000;
/// A flow that the programs have opened is handed to conntrack at this age.
pub const EXPORT_AFTER: u32 = 1000;
/// A resolver may send two queries from one port, for A and for AAAA.
const MOST_QUERIES: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    Forward,
    Reply,
}

flags! {
    /// What one side of a flow has sent.
    Sent {
        const ANYTHING = 1;
        /// An acknowledgment of what the other side sent.
        const ACK = 1 << 1;
        const FIN = 1 << 2;
        const RST = 1 << 3;
    }
}

/// One direction of a flow. Only that direction's packets write it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Leg {
    pub seen_at: Instant,
    pub checked_at: Instant,
    pub epoch: u32,
    pub sequence: u32,
    pub sent: Sent,
    /// Stops at 255.
    pub packets: u8,
    /// 1 once it has acknowledged the segment with the other side's FIN.
    pub has_acknowledged_fin: u8,
    pub padding: u8,
    pub hop: NextHop,
}

impl Leg {
    pub fn is_fresh(&self, now: Instant, settings: &Settings) -> bool {
        self.epoch == settings.epochs.sum() && now.since(self.checked_at) < RECHECK_AFTER
    }

    pub fn mark_checked(&mut self, now: Instant, settings: &Settings) {
        self.checked_at = now;
        self.epoch = settings.epochs.sum();
        self.hop.is_ready = 0;
    }
}

/// Why a flow has a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Role(u8);

impl Role {
    /// The programs opened it past netfilter, and conntrack does not know it yet.
    pub const OWNED: Self = Self(0);
    /// It goes encapsulated to its backend's node, which answers the client.
    pub const RELAYED: Self = Self(1);
    /// Another node relays it to this one, and is told how it stands. Conntrack translates it.
    pub const DECAPSULATED: Self = Self(2);
    /// Conntrack translates it, and least-connections must see it end.
    pub const WATCHED: Self = Self(3);
    /// It needs a last touch after netfilter: another source port, because a flow with a record
    /// has its tuple, or a detour for its replies. Its key is the tuple that it leaves with.
    pub const PASSING: Self = Self(4);
}

flags! {
    Mode {
        /// The record is in the map that never evicts.
        const KEPT = 1;
        /// It is counted in its backend's entry of `loads`.
        const COUNTED = 1 << 1;
        /// A bridge would hand its replies straight to the client, past conntrack.
        const DETOURED = 1 << 2;
        /// The record is in the table of young flows, which it never leaves for a map.
        const YOUNG = 1 << 3;
        /// It is young, and goes to an address of the node's, as only `--fast-path=all` allows.
        const TO_THE_NODE = 1 << 4;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The handshake is not complete, or the UDP unanswered.
    Opening,
    Open,
    HalfClosed,
    Closed,
}

impl Phase {
    /// Of a flow whose client and whose backend have sent this.
    pub fn of([forward, reply]: [Sent; 2], protocol: Protocol) -> Self {
        let answered = match protocol {
            Protocol::UDP => reply.contains(Sent::ANYTHING),
            // The programs check none of its numbers, so they take the backend's word.
            Protocol::SCTP => reply.contains(Sent::ACK),
            _ => forward.contains(Sent::ACK),
        };
        if (forward | reply).contains(Sent::RST) || (forward & reply).contains(Sent::FIN) {
            Self::Closed
        } else if !answered {
            Self::Opening
        } else if (forward | reply).contains(Sent::FIN) {
            Self::HalfClosed
        } else {
            Self::Open
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    /// Of the key, as in [`crate::fast::FastEntry::check`].
    pub check: u32,
    pub backend_port: u16,
    pub source_port: u16,
    pub backend: Address,
    /// The source that the backend sees. Under direct server return, the other node.
    pub source: Address,
    pub forward: Leg,
    pub reply: Leg,
    /// [`ServiceId::NONE`] for [`Role::PASSING`], and for a flow that came for an endpoint.
    pub service: ServiceId,
    pub opened_at: Instant,
    /// Seeds the search for a free port, and gives a relayed flow its outer source port.
    pub seed: u32,
    pub role: Role,
    pub mode: Mode,
    /// Not 0 once the agent has been asked to export it. If that is lost, its next sweep does it.
    pub has_asked: u8,
    pub padding: u8,
}

impl Flow {
    /// Makes this the record of a new flow that is not translated.
    pub fn reset(&mut self, key: &Tuple, role: Role, now: Instant) {
        *self = Self::default();
        (self.check, self.role, self.opened_at) = (Self::check_of(key), role, now);
        (self.source, self.source_port) = (key.source, key.source_port);
        (self.backend, self.backend_port) = (key.destination, key.destination_port);
        (self.forward.seen_at, self.reply.seen_at) = (now, now);
    }

    pub fn check_of(key: &Tuple) -> u32 {
        (key.digest() >> 32) as u32
    }

    pub fn backend(&self, key: &Tuple) -> L4Addr {
        L4Addr::new(self.backend, self.backend_port, key.protocol)
    }

    pub fn set_backend(&mut self, backend: &L4Addr) {
        self.backend = backend.address;
        self.backend_port = backend.port;
    }

    /// This node's address in the outer header, under direct server return. It takes the place of
    /// the replies' hop, which such a flow does not need.
    pub fn relay_source(&self) -> Address {
        cast::<_, [Address; 2]>(self.reply.hop)[0]
    }

    pub fn set_relay_source(&mut self, source: Address) {
        self.reply.hop = cast([source, Address::default()]);
    }

    /// The tuple that the backend gets, of a flow that [has a reverse entry](Self::reverse_key).
    pub fn delivered(&self, key: &Tuple) -> Tuple {
        let source = L4Addr::new(self.source, self.source_port, key.protocol);
        Tuple::new(source, self.backend(key))
    }

    /// The tuple that packets have once the programs have translated them.
    pub fn translated(&self, key: &Tuple, direction: Direction) -> Tuple {
        match direction {
            Direction::Forward => self.delivered(key),
            Direction::Reply => key.reversed(),
        }
    }

    pub fn is_unknown_to_conntrack(&self) -> bool {
        self.role == Role::OWNED || self.role == Role::RELAYED
    }

    pub fn translates_replies(&self) -> bool {
        self.role == Role::OWNED || self.role == Role::PASSING
    }

    /// Where its reverse entry is filed, if it has one.
    pub fn reverse_key(&self, key: &Tuple) -> Option<Tuple> {
        self.translates_replies()
            .then(|| self.delivered(key).reversed())
    }

    /// Whether a reverse entry for `reply` that leads here is still this flow's.
    pub fn answers_to(&self, reply: &Tuple) -> bool {
        self.translates_replies()
            && (reply.source, reply.source_port) == (self.backend, self.backend_port)
            && (reply.destination, reply.destination_port) == (self.source, self.source_port)
    }

    /// Whether the backend would get the same tuple by either record of one flow.
    pub fn is_delivered_like(&self, other: &Self) -> bool {
        (self.backend, self.backend_port) == (other.backend, other.backend_port)
            && (self.source, self.source_port) == (other.source, other.source_port)
    }

    pub fn leg(&mut self, direction: Direction) -> &mut Leg {
        match direction {
            Direction::Forward => &mut self.forward,
            Direction::Reply => &mut self.reply,
        }
    }

    /// Follows the connection's state.
    #[inline(always)]
    pub fn observe(&mut self, direction: Direction, segment: &Segment, now: Instant) {
        // Wider than any one segment, offloaded ones included.
        const NEAR: u32 = 1 << 20;
        // A forged handshake must guess the backend's sequence number this closely.
        const ACKNOWLEDGED: u32 = 1 << 16;

        // The fast path carries the others' packets past their records.
        let sees_all = self.is_unknown_to_conntrack();
        let (leg, other) = match direction {
            Direction::Forward => (&mut self.forward, &self.reply),
            Direction::Reply => (&mut self.reply, &self.forward),
        };
        leg.seen_at = now;
        leg.packets = leg.packets.saturating_add(1);
        let control = segment.control;
        let mut sent = leg.sent;
        if control.contains(Control::RST) {
            // The peer will ignore a stray reset, so the flow must outlive it too.
            let distance = segment.sequence.wrapping_sub(leg.sequence);
            if !sees_all || sent.is_empty() || distance.wrapping_add(NEAR) <= 2 * NEAR {
                leg.sent = sent | Sent::RST;
            }
            return;
        }
        sent.remove(Sent::RST);
        sent.insert(Sent::ANYTHING);
        if control.contains(Control::SYN) {
            sent.remove(Sent::FIN);
        }
        if control.contains(Control::FIN) {
            sent.insert(Sent::FIN);
        }
        if control.contains(Control::ACK)
            && other.sent.contains(Sent::ANYTHING)
            && segment.acknowledgment.wrapping_sub(other.sequence) <= ACKNOWLEDGED
        {
            sent.insert(Sent::ACK);
        }
        if other.sent.contains(Sent::FIN) && is_after(segment.acknowledgment, other.sequence) {
            leg.has_acknowledged_fin = 1;
        }
        // A retransmission must not hide where the FIN was.
        if !(leg.sent & sent).contains(Sent::FIN) || is_after(segment.sequence, leg.sequence) {
            leg.sequence = segment.sequence;
        }
        leg.sent = sent;
    }

    /// By the client, and by the backend.
    pub fn sent(&self) -> [Sent; 2] {
        [self.forward.sent, self.reply.sent]
    }

    pub fn set_sent(&mut self, sent: [Sent; 2]) {
        [self.forward.sent, self.reply.sent] = sent;
    }

    pub fn phase(&self, protocol: Protocol) -> Phase {
        Phase::of(self.sent(), protocol)
    }

    /// The side that has sent its FIN, of a connection that is half closed.
    pub fn closed_by(&self) -> Option<Direction> {
        match self.sent().map(|it| it.contains(Sent::FIN)) {
            [true, false] => Some(Direction::Forward),
            [false, true] => Some(Direction::Reply),
            _ => None,
        }
    }

    /// Whether a side has sent a FIN, and may have to send it or the data before it again.
    pub fn awaits_last_acknowledgment(&self) -> bool {
        let sent = self.forward.sent | self.reply.sent;
        sent & (Sent::FIN | Sent::RST) == Sent::FIN
            && self.forward.has_acknowledged_fin & self.reply.has_acknowledged_fin == 0
    }

    /// Whether the record belongs where nothing is evicted. One that may give way makes room even
    /// while no agent sweeps.
    pub fn must_be_kept(&self, protocol: Protocol) -> bool {
        let (queries, answers) = (self.forward.packets, self.reply.packets);
        self.role != Role::WATCHED
            && match protocol {
                Protocol::UDP => queries > MOST_QUERIES || queries != answers || queries == 0,
                _ => self.phase(protocol) != Phase::Closed,
            }
    }

    pub fn is_in_the_wrong_map(&self, protocol: Protocol) -> bool {
        !self.mode.contains(Mode::YOUNG)
            && self.must_be_kept(protocol) != self.mode.contains(Mode::KEPT)
    }

    /// Whether it is in the wrong map, or closed and still counted as its backend's load.
    #[inline(always)]
    pub fn is_unsettled(&self, protocol: Protocol) -> bool {
        self.is_in_the_wrong_map(protocol)
            || self.mode.contains(Mode::COUNTED) && self.phase(protocol) == Phase::Closed
    }

    /// Whether conntrack could carry it on from here.
    pub fn can_be_exported(&self, protocol: Protocol) -> bool {
        self.role == Role::OWNED
            && (protocol == Protocol::UDP
                || matches!(self.phase(protocol), Phase::Open | Phase::HalfClosed))
    }

    pub fn is_masqueraded(&self, key: &Tuple) -> bool {
        self.source != key.source
    }

    /// Whether it has outlived its first moments. Under `all`, the flows that a node balances for
    /// the outside stay with the programs, since there may be far more than conntrack has room for.
    pub fn is_due_for_export(&self, key: &Tuple, now: Instant, level: FastPath) -> bool {
        now.since(self.opened_at) >= EXPORT_AFTER
            && !(level == FastPath::ALL && self.is_masqueraded(key))
            && self.must_be_kept(key.protocol)
            && self.can_be_exported(key.protocol)
    }

    #[inline(always)]
    pub fn is_due_to_ask(&self, key: &Tuple, now: Instant, level: FastPath) -> bool {
        self.has_asked == 0 && self.is_due_for_export(key, now, level)
    }

    /// Whether the verdict that let it in has lapsed with no answer. Netfilter would judge its next
    /// SYN as new, so it must see that.
    pub fn has_outlived_verdict(&self, protocol: Protocol, now: Instant) -> bool {
        self.role == Role::OWNED
            && protocol == Protocol::TCP
            && self.reply.sent.is_empty()
            && now.since(self.opened_at) >= verdict::TERM
    }

    /// Milliseconds since the last packet.
    pub fn idle(&self, now: Instant) -> u32 {
        let (forward, reply) = (self.forward.seen_at, self.reply.seen_at);
        now.since(forward).min(now.since(reply))
    }

    pub fn is_expired(&self, protocol: Protocol, now: Instant, timeouts: &Timeouts) -> bool {
        self.idle(now) > self.timeout(protocol, now, timeouts)
    }

    /// How long it may be idle.
    pub fn timeout(&self, protocol: Protocol, now: Instant, timeouts: &Timeouts) -> u32 {
        let is_stream = now.since(self.opened_at) > self.idle(now).saturating_add(STREAM_AFTER);
        match (protocol, self.phase(protocol)) {
            (Protocol::UDP, Phase::Open) if is_stream => timeouts.udp_stream,
            // The replies that would make it a stream go unseen.
            (Protocol::UDP, _) if self.role == Role::RELAYED => timeouts.udp_stream,
            (Protocol::UDP, _) => timeouts.udp,
            (_, Phase::Opening) => timeouts.opening,
            (_, Phase::Open) => timeouts.established,
            (_, Phase::HalfClosed) => timeouts.half_closed,
            (_, Phase::Closed) => timeouts.closed,
        }
    }

    /// The source port to try on the given attempt. No port comes twice before all have come.
    #[expect(clippy::cast_possible_truncation, reason = "below the range's length")]
    pub fn candidate_port(&self, attempt: u32, range: PortRange) -> u16 {
        // A prime above any range's length, near 2³² over the golden ratio.
        const STRIDE: u64 = 2_654_435_761;
        let count = u64::from(range.last.wrapping_sub(range.first)) + 1;
        let spread = u64::from(self.seed) + u64::from(attempt) * STRIDE;
        range.first.wrapping_add((spread % count) as u16)
    }
}

/// Reserves one reply tuple for one flow.
///
/// It counts only while its flow exists and [answers to](Flow::answers_to) it. So removing a
/// flow's record ends both directions in one step, and a leftover entry is harmless.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ReverseEntry {
    pub key: Tuple,
    pub made_at: Instant,
    pub padding: u32,
}

impl ReverseEntry {
    pub fn new(key: &Tuple, now: Instant) -> Self {
        Self {
            key: *key,
            made_at: now,
            padding: 0,
        }
    }

    /// It is made just before its flow's record, and must not be taken for a leftover then.
    pub fn is_new(&self, now: Instant) -> bool {
        now.since(self.made_at) < 100
    }
}

// With its key and the kernel's own 56 bytes, a record just fits a 256-byte allocation.
assert_size!(Leg = 52, Flow = 160, ReverseEntry = 48);
