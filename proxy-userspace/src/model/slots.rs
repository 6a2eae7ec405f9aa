//! Which slot of its list each backend has. The `backends` map and the nftables table agree on that,
//! since a hint names a slot.
//!
//! A list has no gaps, and its order depends on nothing but its members, so a restart finds it as it
//! would write it. In the order of addresses, one removal would move every later backend. Here each
//! takes the first slot that is free in an order of its own, and a change in a list of n backends
//! moves about 2 ln n of them.

use std::{mem, ops::RangeInclusive};

use proxy_common::{balance::hash_of_backend, net::L4Addr};

/// Other lists stay sorted. A short one costs little to write again, and a Maglev table could not
/// name every slot of a longer one.
const SCATTERED: RangeInclusive<usize> = 17..=1 << u16::BITS;

/// The slot of each backend of a sorted set.
pub fn of<'a>(set: impl ExactSizeIterator<Item = &'a L4Addr>) -> Vec<usize> {
    let length = set.len();
    if !SCATTERED.contains(&length) {
        return (0..length).collect();
    }
    let (mut is_taken, span) = (vec![false; length], length.next_power_of_two());
    let take = |backend| {
        let hash = hash_of_backend(backend);
        // An odd step visits every number below a power of two.
        let (mut number, step) = ((hash >> 48) as usize, (hash & 0xffff) as usize | 1);
        loop {
            number = (number + step) & (span - 1);
            // As in linear hashing, one more slot takes over one number, and no other changes.
            let slot = number - usize::from(number >= length) * (span / 2);
            if !mem::replace(&mut is_taken[slot], true) {
                return slot;
            }
        }
    };
    set.map(take).collect()
}

/// Moves each item to its slot.
pub fn arrange<T: Copy>(items: &[T], slots: &[usize]) -> Vec<T> {
    let mut list = items.to_vec();
    for (item, &slot) in items.iter().zip(slots) {
        list[slot] = *item;
    }
    list
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use proptest::{prelude::*, sample::Index};
    use proxy_common::net::Protocol;

    use super::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 32, ..crate::seeded() })]

        #[test]
        fn every_backend_has_a_slot_and_a_removal_moves_few(
            length in prop_oneof![1..6000_u32, Just(4096), Just(4097)],
            first in 0..1_u32 << 31,
            leaver: Index,
        ) {
            let ip = |n| IpAddr::from(Ipv4Addr::from_bits(first + n));
            let mut set: Vec<_> = (0..length).map(|n| L4Addr::new(ip(n).into(), 80, Protocol::TCP)).collect();
            let mut before = arrange(&set, &of(set.iter()));
            let whole = set.clone();
            set.remove(leaver.index(set.len()));
            let after = arrange(&set, &of(set.iter()));
            let moved = before.iter().zip(&after).filter(|(old, new)| old != new).count();
            prop_assert!(moved <= 40, "{moved} of {length}");
            before.sort();
            prop_assert_eq!(before, whole);
        }
    }
}
