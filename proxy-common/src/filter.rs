//! A Bloom filter of tuples, which has false positives and no false negatives.
//!
//! One tells the programs which tuples conntrack may have, so that no flow of their own takes one.
//! Another spares most packets the search for an entry of the fast path.
//!
//! Each word has a recent half and an old one. Whoever adds a tuple marks the recent half. To get
//! rid of the tuples that have gone, the agent adds all that are left, and then [ages](aged) each
//! word.

use crate::net::Tuple;

/// The sizes of the two filters.
pub const CONNTRACK_WORDS: usize = 1 << 17;
pub const FAST_WORDS: usize = 1 << 12;

/// A tuple's place, which is the same for both of its directions.
#[derive(Clone, Copy)]
pub struct Place(u64);

impl Place {
    pub fn of(tuple: &Tuple) -> Self {
        Self(tuple.from().digest().wrapping_add(tuple.to().digest()))
    }

    /// In a filter of so many `words`, which is a power of two.
    #[expect(clippy::cast_possible_truncation, reason = "at most 17 bits are left")]
    pub fn index(self, words: usize) -> u32 {
        (self.0 >> (u64::BITS - words.ilog2())) as u32
    }

    /// What adding the tuple sets in its word. With a single mark, the flows that a false positive
    /// sends to the kernel path would soon fill the filter by themselves.
    pub fn marks(self) -> u64 {
        let mark = |from: u32| 1 << (self.0 >> from & 31);
        mark(32) | mark(37) | mark(42)
    }

    pub fn is_in(self, word: u64) -> bool {
        self.marks() & !(word | word >> u32::BITS) == 0
    }
}

/// The word without its old half, whose place the recent half takes.
pub fn aged(word: u64) -> u64 {
    word << u32::BITS
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, net::IpAddr, ops::Range};

    use proptest::prelude::*;

    use super::*;
    use crate::net::{L4Addr, Protocol};

    fn tuple(ips: [IpAddr; 2], ports: [u16; 2]) -> Tuple {
        let end = |ip: IpAddr, port| L4Addr::new(ip.into(), port, Protocol::TCP);
        Tuple::new(end(ips[0], ports[0]), end(ips[1], ports[1]))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_tuple_is_found_both_ways_until_it_has_aged_twice(ips: [IpAddr; 2], ports: [u16; 2]) {
            let tuple = tuple(ips, ports);
            let (place, back) = (Place::of(&tuple), Place::of(&tuple.reversed()));
            prop_assert_eq!(place.index(CONNTRACK_WORDS), back.index(CONNTRACK_WORDS));
            let word = place.marks();
            let words = [0, word, aged(word), aged(aged(word))];
            prop_assert_eq!(words.map(|word| back.is_in(word)), [false, true, true, false]);
        }
    }

    #[test]
    fn a_busy_nodes_tuples_bar_few_others() {
        let lookups = |ports: Range<u16>| {
            let flows = ports.flat_map(|port| (0..100).map(move |pod| (pod, port)));
            flows.map(|(pod, port)| {
                let ips = [[10, 244, 1, pod].into(), [10, 96, 0, 10].into()];
                Place::of(&tuple(ips, [port, 53]))
            })
        };
        let mut words = HashMap::<u32, u64>::new();
        for place in lookups(32_768..34_768) {
            *words.entry(place.index(CONNTRACK_WORDS)).or_default() |= place.marks();
        }
        let is_barred = |place: &Place| {
            let word = words.get(&place.index(CONNTRACK_WORDS));
            word.is_some_and(|&word| place.is_in(word))
        };
        let barred = lookups(34_768..35_768).filter(is_barred).count();
        assert!(barred < 1500, "200,000 tuples bar {barred} of 100,000");
    }
}
