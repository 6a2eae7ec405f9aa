//! The agent's side of a [filter of tuples](proxy_common::filter).

use anyhow::Result;
use proxy_common::{
    filter::{Place, aged},
    net::Tuple,
};

use super::{
    mapped::{Mapped, update},
    pins,
};

pub struct Filter(Mapped<u64>);

impl Filter {
    pub fn open(name: &'static str) -> Result<Self> {
        Mapped::open_in(&pins::maps(), name).map(Self)
    }

    pub fn insert(&self, tuple: &Tuple) {
        let (place, words) = (Place::of(tuple), self.0.words());
        if let Some(word) = words.get(place.index(words.len()) as usize) {
            update(word, |word: u64| word | place.marks());
        }
    }

    /// Forgets the tuples that nobody has inserted since the last call.
    pub fn age(&self) {
        for word in self.0.words() {
            update(word, aged);
        }
    }
}
