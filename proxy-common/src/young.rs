//! The table of young flows: those that the programs open, and that keep their source.
//!
//! Most of them end within milliseconds, and for those a record and a reverse entry in hash maps
//! would cost as much as conntrack does. This table is an array of buckets instead. The client's
//! socket picks the bucket, and both directions of the flow name that socket, so one record serves
//! both.

use bytemuck::{Pod, Zeroable, cast};

use crate::{
    flow::Flow,
    net::{L4Addr, Tuple},
    time::{Instant, Timeouts},
};

pub const BUCKETS: usize = 1 << 11;
/// The slots of each bucket.
pub const WAYS: u32 = 8;
pub const SLOTS: usize = BUCKETS * WAYS as usize;

/// A flow that is over keeps its slot for so many milliseconds, for its last packets.
const LINGER: u32 = 50;
/// The same, while a segment may yet be sent again. It allows for four losses in a row.
const LINGER_FOR_RETRANSMISSIONS: u32 = 3500;

/// Says whose records its slots hold. It lies apart from them, so that a search that finds nothing
/// stays in the CPU's cache.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Bucket {
    /// For each slot, its client's [`Client::tag`], or 0 if it is free.
    pub tags: [u16; WAYS as usize],
    /// Not 0 while a program adds or removes a record.
    pub is_locked: u32,
    /// Where the search for a slot begins, so that the oldest record gives way first.
    pub next: u32,
}

impl Bucket {
    /// Compares four tags at a time, with no branch.
    pub fn has(&self, tag: u16) -> bool {
        const ONES: u64 = 0x0001_0001_0001_0001;
        let zeros = |tags: u64| {
            let difference = tags ^ (u64::from(tag) * ONES);
            difference.wrapping_sub(ONES) & !difference & ONES << 15
        };
        let [first, second]: [u64; 2] = cast(self.tags);
        zeros(first) | zeros(second) != 0
    }
}

/// Where a client's flows are.
#[derive(Clone, Copy)]
pub struct Client(u64);

impl Client {
    pub fn of(socket: &L4Addr) -> Self {
        Self(socket.digest())
    }

    #[expect(clippy::cast_possible_truncation, reason = "11 bits are left")]
    pub fn bucket(self) -> u32 {
        (self.0 >> (u64::BITS - BUCKETS.ilog2())) as u32
    }

    pub fn tag(self) -> u16 {
        (self.0 >> 36 & 0xffff) as u16 | 1
    }

    pub fn slot(self, way: u32) -> u32 {
        self.bucket() * WAYS + way
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    pub key: Tuple,
    pub flow: Flow,
}

impl Record {
    /// Whether a new flow may take its slot.
    pub fn gives_way(&self, now: Instant, timeouts: &Timeouts) -> bool {
        let (flow, protocol) = (&self.flow, self.key.protocol);
        let linger = if flow.awaits_last_acknowledgment() {
            LINGER_FOR_RETRANSMISSIONS
        } else {
            LINGER
        };
        !flow.must_be_kept(protocol) && flow.idle(now) >= linger
            || flow.is_expired(protocol, now, timeouts)
    }
}

assert_size!(Bucket = 24, Record = 200);

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use proptest::prelude::*;

    use super::*;
    use crate::{
        flow::Direction,
        net::Protocol,
        segment::{Control, Segment},
    };

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_bucket_has_its_own_tags_and_no_others(
            tags in prop::array::uniform8(prop_oneof![0..3_u16, 0x7fff..0x8002_u16, any::<u16>()]),
            tag in prop_oneof![1..3_u16, 0x7fff..0x8002_u16],
        ) {
            prop_assert_eq!(Bucket { tags, ..Bucket::default() }.has(tag), tags.contains(&tag));
        }
    }

    /// An upgrade finds pinned records and filters by these numbers.
    #[test]
    fn digests_are_those_of_this_layout() {
        let end = |ip: IpAddr, port| L4Addr::new(ip.into(), port, Protocol::UDP);
        let (pod, far) = ([10, 244, 1, 2], [0xfd00_u16, 0, 0, 0, 0, 0, 0, 0xa]);
        let tuple = Tuple::new(end(pod.into(), 40_000), end(far.into(), 53));
        assert_eq!(
            (crate::LAYOUT_VERSION, tuple.from().digest(), tuple.digest()),
            (3, 5_987_656_746_764_203_012, 2_501_028_164_297_127_300)
        );
    }

    #[test]
    fn a_closed_connection_stays_until_its_last_segment_is_acknowledged() {
        let mut record = Record::default();
        record.key.protocol = Protocol::TCP;
        let mut gives_way_after = |direction, control, sequence, acknowledgment| {
            let segment = Segment {
                sequence,
                acknowledgment,
                control: control | Control::ACK,
            };
            record.flow.observe(direction, &segment, Instant::default());
            record.gives_way(Instant { millis: 1000 }, &Timeouts::default())
        };
        assert!(!gives_way_after(Direction::Forward, Control::FIN, 100, 500));
        // The two segments before this FIN are lost.
        assert!(!gives_way_after(Direction::Reply, Control::FIN, 600, 101));
        assert!(!gives_way_after(Direction::Forward, Control::ACK, 101, 500));
        assert!(!gives_way_after(Direction::Reply, Control::ACK, 500, 101));
        assert!(!gives_way_after(Direction::Forward, Control::ACK, 101, 550));
        assert!(gives_way_after(Direction::Forward, Control::ACK, 101, 601));
    }

    #[test]
    fn only_a_flow_that_has_been_over_for_a_while_gives_way() {
        let mut record = Record::default();
        record.key.protocol = Protocol::UDP;
        let after = |record: &Record| {
            [10, 1000, 31_000]
                .map(|millis| record.gives_way(Instant { millis }, &Timeouts::default()))
        };
        let (datagram, start) = (Segment::default(), Instant::default());
        record.flow.observe(Direction::Forward, &datagram, start);
        assert_eq!(after(&record), [false, false, true], "unanswered");
        record.flow.observe(Direction::Reply, &datagram, start);
        assert_eq!(after(&record), [false, true, true], "answered");
    }
}
