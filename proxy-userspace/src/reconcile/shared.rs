//! A map whose entries several Services may have a say in.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    hash::Hash,
};

use anyhow::Result;

use super::mirror::{AnyMirror, Mirror, Store};

pub struct Shared<K, Wish, V> {
    mirror: Mirror<K, V>,
    wishes: HashMap<K, Vec<Wish>>,
    /// Makes one value, or none, of all the wishes for one key.
    settle: fn(&[Wish]) -> Option<V>,
    unsettled: BTreeSet<K>,
}

impl<K: Copy + Ord + Hash, Wish: Clone + PartialEq, V: Copy + PartialEq> Shared<K, Wish, V> {
    /// The first flush removes whatever nobody has wished for by then.
    pub fn adopt(store: Box<dyn Store<K, V>>, settle: fn(&[Wish]) -> Option<V>) -> Result<Self> {
        let mirror = Mirror::adopt(store)?;
        Ok(Self {
            unsettled: mirror.entries().keys().copied().collect(),
            mirror,
            wishes: HashMap::new(),
            settle,
        })
    }

    pub fn exchange(&mut self, withdrawn: &[(K, Wish)], made: &[(K, Wish)]) {
        if withdrawn == made {
            return;
        }
        for (key, wish) in made {
            let wishes = self
                .wishes
                .entry(*key)
                .or_insert_with(|| Vec::with_capacity(1));
            wishes.push(wish.clone());
        }
        for (key, wish) in withdrawn {
            if let Entry::Occupied(mut wishes) = self.wishes.entry(*key)
                && let Some(place) = wishes.get().iter().position(|other| other == wish)
            {
                wishes.get_mut().swap_remove(place);
                if wishes.get().is_empty() {
                    wishes.remove();
                }
            }
        }
        self.unsettled
            .extend(withdrawn.iter().chain(made).map(|(key, _)| *key));
    }

    pub fn wanted(&self, key: &K) -> &[Wish] {
        self.wishes.get(key).map_or(&[], Vec::as_slice)
    }

    /// The wishes for the keys that the next flush will look at.
    pub fn unsettled(&self) -> impl Iterator<Item = &Wish> {
        self.unsettled.iter().flat_map(|key| self.wanted(key))
    }

    /// Writes all that it can. What fails is left for the next flush.
    pub fn flush(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        self.unsettled.retain(|key| {
            let value = self
                .wishes
                .get(key)
                .and_then(|wishes| (self.settle)(wishes));
            self.mirror
                .set(*key, value)
                .map_err(|error| outcome = Err(error))
                .is_err()
        });
        outcome
    }

    pub fn written(&self) -> impl Iterator<Item = &V> {
        self.mirror.entries().values()
    }

    pub fn mirror(&mut self) -> &mut dyn AnyMirror {
        &mut self.mirror
    }
}
