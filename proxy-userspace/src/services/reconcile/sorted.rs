//! An ordered map for entries that mostly come in order, as a first sync's do. A `BTreeMap` would
//! then leave each of its nodes half empty.

use std::ops::{Bound, RangeBounds};

const RUN: usize = 64;

pub struct Sorted<K, V> {
    /// None is empty.
    runs: Vec<Vec<(K, V)>>,
    len: usize,
}

impl<K, V> Default for Sorted<K, V> {
    fn default() -> Self {
        Self {
            runs: Vec::new(),
            len: 0,
        }
    }
}

impl<K: Ord, V> Sorted<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The run that a key belongs in, and where it is in that or would be.
    fn find(&self, key: &K) -> (usize, Result<usize, usize>) {
        let ends_before = |run: &Vec<(K, V)>| run.last().is_some_and(|it| it.0 < *key);
        match self.runs.split_last() {
            None => (0, Err(0)),
            Some((last, others)) if ends_before(last) => (others.len(), Err(last.len())),
            Some((_, others)) => {
                let run = others.partition_point(ends_before);
                (run, self.runs[run].binary_search_by(|it| it.0.cmp(key)))
            }
        }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let (run, place) = self.find(key);
        place.ok().map(|place| &self.runs[run][place].1)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (run, place) = self.find(key);
        place.ok().map(|place| &mut self.runs[run][place].1)
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.find(key).1.is_ok()
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let (mut run, mut place) = match self.find(&key) {
            (run, Ok(place)) => {
                return Some(std::mem::replace(&mut self.runs[run][place].1, value));
            }
            (run, Err(place)) => (run, place),
        };
        if self.runs.is_empty() {
            self.runs.push(Vec::new());
        } else if self.runs[run].len() == RUN {
            let kept = if place == RUN { RUN } else { RUN / 2 };
            let mut next = Vec::with_capacity(RUN);
            next.extend(self.runs[run].drain(kept..));
            self.runs.insert(run + 1, next);
            if place >= kept {
                (run, place) = (run + 1, place - kept);
            }
        }
        self.runs[run].insert(place, (key, value));
        self.len += 1;
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (run, place) = self.find(key);
        let (place, entries) = (place.ok()?, &mut self.runs[run]);
        let (_, value) = entries.remove(place);
        if entries.is_empty() {
            self.runs.remove(run);
        } else if entries.len() == RUN / 8 {
            entries.shrink_to(RUN / 4);
        }
        self.len -= 1;
        Some(value)
    }

    pub fn range(&self, range: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        let (run, place) = match range.start_bound() {
            Bound::Included(key) | Bound::Excluded(key) => self.find(key),
            Bound::Unbounded => (0, Err(0)),
        };
        let is_excluded = matches!(range.start_bound(), Bound::Excluded(_));
        let place = place.map_or_else(|it| it, |it| it + usize::from(is_excluded));
        let rest = self.runs[run..].iter().flatten().skip(place);
        rest.map_while(move |(key, value)| range.contains(key).then_some((key, value)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.runs.iter().flatten().map(|it| &it.0)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.runs.iter().flatten().map(|it| &it.1)
    }
}

impl<K: Ord, V> Extend<(K, V)> for Sorted<K, V> {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        for (key, value) in entries {
            self.insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 64, ..crate::seeded() })]

        #[test]
        fn it_does_what_a_btree_does(steps in vec((any::<bool>(), 0..600_u32, 0..200_u32, 1..4_usize), 0..20)) {
            let (mut ours, mut theirs) = (Sorted::default(), BTreeMap::new());
            for (is_removal, first, count, step) in steps {
                for key in (first..first + count).step_by(step) {
                    prop_assert_eq!(ours.get(&key), theirs.get(&key));
                    if is_removal {
                        prop_assert_eq!(ours.remove(&key), theirs.remove(&key));
                    } else {
                        prop_assert_eq!(ours.insert(key, count), theirs.insert(key, count));
                    }
                }
                let open = (Bound::Excluded(count), Bound::Included(count + first));
                prop_assert!(ours.range(open).eq(theirs.range(open)));
                prop_assert!(ours.range(count..count + first).eq(theirs.range(count..count + first)));
                prop_assert!(ours.range(..).eq(&theirs) && ours.len() == theirs.len());
            }
        }
    }

    #[test]
    fn entries_that_come_in_order_leave_no_room_unused() {
        let mut map = Sorted::default();
        map.extend((0..10 * RUN).map(|key| (key, ())));
        assert_eq!(map.runs.iter().map(Vec::capacity).sum::<usize>(), map.len());
    }
}
