//! The elements of one set. A large cluster has hundreds of thousands, so they share one buffer.

use std::hash::BuildHasher as _;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    None,
    Data(&'a [u8]),
    Goto(&'a str),
}

pub type Element<'a> = (&'a [u8], Value<'a>);

#[derive(Clone, Debug, Default)]
pub struct Elements {
    bytes: Vec<u8>,
    places: HashTable<Place>,
    hasher: RandomState,
}

/// Where a key is, with its value after it. The kernel takes neither above 255 bytes.
#[derive(Clone, Copy, Debug)]
struct Place {
    start: u32,
    key: u8,
    value: u8,
    is_goto: bool,
}

impl Place {
    fn key(self, bytes: &[u8]) -> &[u8] {
        &bytes[self.start as usize..][..self.key.into()]
    }

    fn element(self, bytes: &[u8]) -> Element<'_> {
        let (key, rest) = bytes[self.start as usize..].split_at(self.key.into());
        let value = match &rest[..self.value.into()] {
            [] => Value::None,
            name if self.is_goto => Value::Goto(str::from_utf8(name).unwrap_or_default()),
            data => Value::Data(data),
        };
        (key, value)
    }
}

impl Elements {
    /// Of two with one key, the later counts.
    pub fn insert(&mut self, key: &[u8], value: Value<'_>) {
        let data = match value {
            Value::None => &[],
            Value::Data(data) => data,
            Value::Goto(chain) => chain.as_bytes(),
        };
        let place = Place {
            start: self.bytes.len().try_into().unwrap_or(u32::MAX),
            key: key.len().try_into().unwrap_or(u8::MAX),
            value: data.len().try_into().unwrap_or(u8::MAX),
            is_goto: matches!(value, Value::Goto(_)),
        };
        self.bytes.extend(key);
        self.bytes.extend(data);
        let entry = self.places.entry(
            self.hasher.hash_one(key),
            |it| it.key(&self.bytes) == key,
            |it| self.hasher.hash_one(it.key(&self.bytes)),
        );
        entry.insert(place);
    }

    fn get(&self, key: &[u8]) -> Option<Element<'_>> {
        let is_it = |it: &Place| it.key(&self.bytes) == key;
        let place = self.places.find(self.hasher.hash_one(key), is_it)?;
        Some(place.element(&self.bytes))
    }

    /// Those that `other` lacks, or has with another value.
    pub fn beyond(&self, other: Option<&Self>) -> Selection<'_> {
        let differs = |place: &Place| {
            other.is_none_or(|other| {
                let element = place.element(&self.bytes);
                other.get(element.0) != Some(element)
            })
        };
        Selection {
            bytes: &self.bytes,
            places: self.places.iter().copied().filter(differs).collect(),
        }
    }
}

/// Some elements of a set, in no order.
#[derive(Default)]
pub struct Selection<'a> {
    bytes: &'a [u8],
    places: Vec<Place>,
}

impl<'a> Selection<'a> {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Element<'a>> {
        self.places.iter().map(|it| it.element(self.bytes))
    }
}
