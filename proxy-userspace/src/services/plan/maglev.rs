//! Maglev's tables (Eisenbud et al., NSDI 2016). Each backend has its own order of preference over
//! the positions, and they take turns to claim the best that is still free.
//!
//! Nodes of different versions must build the same table, so nothing here may ever change.

use std::{cmp::Reverse, collections::BinaryHeap, iter};

use bytemuck::{Zeroable as _, cast_slice_mut};
use proxy_common::{
    balance::{MaglevPage, hash_of_backend},
    net::L4Addr,
};

const TABLE: usize = MaglevPage::TABLE as usize;
const FREE: u16 = u16::MAX;

/// The table for `set`, which is sorted and has these weights and slots. A set of one needs none, and
/// in one that is longer than the table, the last backends get no position.
pub fn pages(set: &[L4Addr], weights: &[u16], slots: &[usize]) -> Vec<MaglevPage> {
    let width = MaglevPage::width(set.len().try_into().unwrap_or(u32::MAX));
    let mut pages = vec![MaglevPage::zeroed(); width as usize];
    if width > 0 {
        let words: &mut [u16] = cast_slice_mut(&mut pages);
        for (position, place) in (0..).zip(table(set, weights)) {
            let (word, shift) = MaglevPage::locate(position, width);
            words[word] |= u16::try_from(slots[usize::from(place)]).unwrap_or(place) << shift;
        }
    }
    pages
}

fn table(set: &[L4Addr], weights: &[u16]) -> Vec<u16> {
    if weights.iter().min() == weights.iter().max() {
        fill(set, (0..FREE).take(set.len()).cycle())
    } else {
        fill(set, turns_by_weight(weights))
    }
}

/// Each backend's turns come at even intervals, which are the shorter the heavier it is.
fn turns_by_weight(weights: &[u16]) -> impl Iterator<Item = u16> {
    let turn = |(place, &weight): (u16, &u16)| {
        let interval = (1 << 40) / u64::from(weight.max(1));
        Reverse((interval / 2, place, interval))
    };
    let mut queue: BinaryHeap<_> = (0..FREE).zip(weights).map(turn).collect();
    iter::from_fn(move || {
        let mut next = queue.peek_mut()?;
        let Reverse((time, place, interval)) = &mut *next;
        *time += *interval;
        Some(*place)
    })
}

fn fill(set: &[L4Addr], turns: impl Iterator<Item = u16>) -> Vec<u16> {
    let mut preferences: Vec<_> = set.iter().map(Preference::of).collect();
    let mut table = vec![FREE; TABLE];
    for place in turns.take(TABLE) {
        let preference = &mut preferences[usize::from(place)];
        while table[preference.position] != FREE {
            preference.advance();
        }
        table[preference.position] = place;
    }
    table
}

/// As the table's length is prime, steps of any one size visit every position.
struct Preference {
    position: usize,
    step: usize,
}

impl Preference {
    fn of(backend: &L4Addr) -> Self {
        let hash = hash_of_backend(backend);
        let [high, low] = [(hash >> 32) as usize, (hash & 0xffff_ffff) as usize];
        Self {
            position: high % TABLE,
            step: low % (TABLE - 1) + 1,
        }
    }

    fn advance(&mut self) {
        // A division here would take most of the time that a table takes.
        let next = self.position + self.step;
        self.position = next.min(next.wrapping_sub(TABLE));
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

    use proxy_common::{
        balance::hash_of_client,
        net::{Protocol, Tuple},
    };

    use super::*;
    use crate::model::slots;

    const FAMILIES: [fn(u32) -> IpAddr; 2] = [
        |n| Ipv4Addr::from_bits(0x0af4_0000 + n).into(),
        |n| Ipv6Addr::from_bits((0xfd00 << 112) + u128::from(n)).into(),
    ];

    fn socket(ip: IpAddr, port: u16) -> L4Addr {
        L4Addr::new(ip.into(), port, Protocol::TCP)
    }

    fn backends(family: fn(u32) -> IpAddr, count: u32) -> Vec<L4Addr> {
        (0..count).map(|n| socket(family(n), 8080)).collect()
    }

    fn look_up(pages: &[MaglevPage], backends: u32, hash: u64) -> usize {
        MaglevPage::place(hash, backends, |page| pages.get(page as usize)).unwrap() as usize
    }

    /// The place that the programs find for each of many clients' connections.
    fn picks(
        family: fn(u32) -> IpAddr,
        set: &[L4Addr],
        clients: u32,
    ) -> impl Iterator<Item = usize> {
        let sorted: Vec<_> = (0..set.len()).collect();
        let (pages, frontend) = (pages(set, &[], &sorted), socket(family(1 << 20), 80));
        let count = set.len().try_into().unwrap();
        let pick =
            move |client| look_up(&pages, count, hash_of_client(&Tuple::new(client, frontend)));
        let ports = move |n| (32_768..33_768).map(move |port| socket(family((1 << 21) + n), port));
        (0..clients).flat_map(ports).map(pick)
    }

    /// How far the busiest or the idlest of `backends` is from the mean, as a share of it.
    fn spread(places: impl IntoIterator<Item = usize>, backends: u32) -> f64 {
        let mut counts = vec![0.0; backends as usize];
        for place in places {
            counts[place] += 1.0;
        }
        let mean = counts.iter().sum::<f64>() / f64::from(backends);
        let deviations = counts.iter().map(|count| (count / mean - 1.0).abs());
        deviations.fold(0.0, f64::max)
    }

    #[test]
    fn a_hundred_backends_get_shares_within_two_percent() {
        for family in FAMILIES {
            let set = backends(family, 100);
            let of_table = spread(table(&set, &[]).into_iter().map(usize::from), 100);
            let of_clients = spread(picks(family, &set, 10_000), 100);
            println!("spread: {of_table:.4} of the table, {of_clients:.4} of 10,000,000 tuples");
            assert!(of_table < 0.004 && of_clients < 0.02);
        }
    }

    #[test]
    fn few_other_tuples_move_when_one_backend_of_a_hundred_leaves() {
        for family in FAMILIES {
            let all = backends(family, 100);
            let before: Vec<_> = picks(family, &all, 50).collect();
            for leaver in [0, 37, 99] {
                let mut rest = all.clone();
                rest.remove(leaver);
                let (mut others, mut moved) = (0, 0);
                for (&old, new) in before.iter().zip(picks(family, &rest, 50)) {
                    others += u32::from(old != leaver);
                    moved += u32::from(old != leaver && all[old] != rest[new]);
                }
                let share = f64::from(moved) / f64::from(others);
                println!("moved: {share:.4} of the other tuples");
                assert!(share < 0.015);
            }
        }
    }

    #[test]
    fn pages_grow_with_the_set_and_hold_the_whole_table() {
        assert!(pages(&[], &[], &[]).is_empty());
        let sizes = [
            (1, 0),
            (2, 1),
            (3, 2),
            (4, 2),
            (5, 4),
            (16, 4),
            (17, 8),
            (256, 8),
            (257, 16),
            (70_000, 16),
        ];
        for (count, expected) in sizes {
            let set = backends(FAMILIES[0], count);
            let slots = slots::of(set.iter());
            let (pages, list) = (pages(&set, &[], &slots), slots::arrange(&set, &slots));
            assert_eq!(pages.len(), expected, "{count} backends");
            let found =
                (0..MaglevPage::TABLE).map(|hash| list[look_up(&pages, count, hash.into())]);
            assert!(
                found.eq(table(&set, &[]).into_iter().map(|it| set[usize::from(it)])),
                "{count} backends"
            );
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 8, ..crate::seeded() })]

        #[test]
        fn shares_follow_the_weights(weights in proptest::collection::vec(1_u16.., 2..20)) {
            let set = backends(FAMILIES[0], weights.len().try_into().unwrap());
            let (table, sum) = (table(&set, &weights), weights.iter().map(|&it| usize::from(it)).sum::<usize>());
            for (place, &weight) in (0..).zip(&weights) {
                let positions = table.iter().filter(|&&it| it == place).count();
                assert!(positions.abs_diff(TABLE * usize::from(weight) / sum) <= 3);
            }
        }
    }

    #[test]
    fn a_change_of_weight_moves_few_other_tuples() {
        let (set, mut weights) = (backends(FAMILIES[0], 10), [100; 10]);
        let before = table(&set, &weights);
        weights[3] = 50;
        let pairs = before.into_iter().zip(table(&set, &weights));
        let moved = pairs.filter(|&(old, new)| old != 3 && old != new).count();
        assert!(moved < TABLE / 100, "{moved}");
    }

    #[test]
    fn the_table_is_the_one_that_earlier_versions_build() {
        assert_eq!(
            table(&backends(FAMILIES[0], 10), &[])[..12],
            [8, 8, 3, 9, 5, 0, 9, 7, 6, 5, 3, 8]
        );
    }
}
