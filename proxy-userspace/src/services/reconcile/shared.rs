//! A map whose entries several Services may share.

use std::{collections::BTreeSet, mem};

use anyhow::Result;
use smallvec::SmallVec;

use super::{
    mirror::{AnyMirror, Mirror},
    sorted::Sorted,
    store::Store,
};

/// Bounds the memory that a first sync needs on top of what it keeps.
const BATCH: usize = 1024;

pub struct Shared<K, Wish, V> {
    mirror: Mirror<K, V>,
    wishes: Sorted<K, SmallVec<[Wish; 1]>>,
    /// Makes one value, or none, of all the wishes for one key.
    settle: fn(&[Wish]) -> Option<V>,
    /// A key may be here more than once.
    unsettled: Vec<K>,
    /// At least as many as the keys that the next flush will add.
    unwritten: usize,
}

impl<K: Copy + Ord, Wish: Clone + PartialEq, V: Copy + PartialEq> Shared<K, Wish, V> {
    /// The first flush removes whatever nobody has wished for by then.
    pub fn adopt(store: Box<dyn Store<K, V>>, settle: fn(&[Wish]) -> Option<V>) -> Result<Self> {
        let mirror = Mirror::adopt(store)?;
        Ok(Self {
            unsettled: mirror.entries().keys().copied().collect(),
            mirror,
            wishes: Sorted::default(),
            settle,
            unwritten: 0,
        })
    }

    pub fn exchange(&mut self, withdrawn: &[(K, Wish)], made: &[(K, Wish)]) {
        let (withdrawn, made) = differing(withdrawn, made);
        for (key, wish) in made {
            if let Some(wishes) = self.wishes.get_mut(key) {
                wishes.push(wish.clone());
            } else {
                self.unwritten += usize::from(!self.mirror.entries().contains_key(key));
                self.wishes.insert(*key, [wish.clone()].into());
            }
        }
        for (key, wish) in withdrawn {
            if let Some(wishes) = self.wishes.get_mut(key)
                && let Some(place) = wishes.iter().position(|other| other == wish)
            {
                wishes.swap_remove(place);
                if wishes.is_empty() {
                    self.wishes.remove(key);
                }
            }
        }
        self.unsettled
            .extend(withdrawn.iter().chain(made).map(|(key, _)| *key));
    }

    /// Whether the key has room in the map already.
    pub fn has(&self, key: &K) -> bool {
        self.wishes.contains_key(key) || self.mirror.entries().contains_key(key)
    }

    pub fn count_new(&self, keys: impl Iterator<Item = K>) -> usize {
        let new: BTreeSet<_> = keys.filter(|key| !self.has(key)).collect();
        new.len()
    }

    pub fn taken(&self) -> usize {
        self.mirror.len() + self.unwritten
    }

    pub fn wanted(&self, key: &K) -> &[Wish] {
        self.wishes.get(key).map_or(&[], SmallVec::as_slice)
    }

    /// The keys that the next flush will look at, each once.
    pub fn unsettled_keys(&mut self) -> Vec<K> {
        self.unsettled.sort_unstable();
        self.unsettled.dedup();
        self.unsettled.clone()
    }

    /// The wishes for the keys that the next flush will look at.
    pub fn unsettled(&self) -> impl Iterator<Item = &Wish> {
        self.unsettled.iter().flat_map(|key| self.wanted(key))
    }

    /// Has the next flush look at every key.
    pub fn unsettle(&mut self) {
        self.unsettled
            .extend(self.wishes.keys().chain(self.mirror.entries().keys()));
    }

    pub fn unsettle_some(&mut self, keys: impl Iterator<Item = K>) {
        self.unsettled.extend(keys);
    }

    /// Writes all that it can. What fails is left for the next flush.
    pub fn flush(&mut self) -> Result<()> {
        let mut keys = mem::take(&mut self.unsettled);
        keys.sort_unstable();
        keys.dedup();
        let value = |key: &K| (self.settle)(self.wishes.get(key)?);
        // Removals come first, as they make room.
        let mut is_done = self
            .mirror
            .remove(keys.iter().copied().filter(|key| value(key).is_none()))
            .is_ok();
        for batch in keys.chunks(BATCH) {
            let entries = batch.iter().filter_map(|key| Some((*key, value(key)?)));
            is_done &= self.mirror.put(entries).is_ok();
        }
        let mut outcome = Ok(());
        if !is_done {
            // A full map still takes a new value for a key that it has.
            keys.retain(|key| {
                let written = self.mirror.set(*key, value(key));
                written.map_err(|error| outcome = Err(error)).is_err()
            });
            self.unsettled = keys;
        }
        self.unwritten = self.unsettled.len();
        outcome
    }

    pub fn written(&self) -> impl Iterator<Item = &V> {
        self.mirror.entries().values()
    }

    pub fn mirror(&mut self) -> &mut dyn AnyMirror {
        &mut self.mirror
    }
}

/// Leaves out the start and the end that both have in common, which for a large Service is most.
fn differing<'a, T: PartialEq>(mut old: &'a [T], mut new: &'a [T]) -> (&'a [T], &'a [T]) {
    while let ([a, old_rest @ ..], [b, new_rest @ ..]) = (old, new)
        && a == b
    {
        (old, new) = (old_rest, new_rest);
    }
    while let ([old_rest @ .., a], [new_rest @ .., b]) = (old, new)
        && a == b
    {
        (old, new) = (old_rest, new_rest);
    }
    (old, new)
}
