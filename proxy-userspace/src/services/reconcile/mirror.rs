//! A copy of a map that records a change only once the kernel has accepted it.

use std::{
    collections::BTreeSet,
    error::Error,
    fmt,
    hash::{DefaultHasher, Hash as _, Hasher as _},
    mem,
    ops::RangeBounds,
};

use anyhow::Result;
use proxy_common::{
    balance::MaglevPage,
    net::Protocol,
    service::{ServiceName, Text},
};

use super::{sorted::Sorted, store::Store};

/// What a mirror keeps of a value. Values with equal summaries need no write.
pub trait Summary<V>: PartialEq {
    fn of(value: &V) -> Self;
    /// A value to write in the place of one that has been lost, if the summary tells of one.
    fn restored(&self) -> Option<V>;
}

impl<V: Copy + PartialEq> Summary<V> for V {
    fn of(value: &V) -> Self {
        *value
    }

    fn restored(&self) -> Option<V> {
        Some(*self)
    }
}

/// For a value that is too large to keep.
#[derive(PartialEq)]
pub struct Digest(u64);

impl Summary<MaglevPage> for Digest {
    fn of(page: &MaglevPage) -> Self {
        let mut hasher = DefaultHasher::new();
        page.places.hash(&mut hasher);
        Self(hasher.finish())
    }

    fn restored(&self) -> Option<MaglevPage> {
        None
    }
}

/// A name without its padding, which is most of it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct ShortName {
    /// The namespace, the name and the port's name, with a NUL between them.
    texts: Box<str>,
    protocol: Protocol,
    ip_version: u8,
}

impl Summary<ServiceName> for ShortName {
    fn of(port: &ServiceName) -> Self {
        Self {
            texts: [&port.namespace, &port.name, &port.port_name]
                .map(Text::as_str)
                .join("\0")
                .into(),
            protocol: port.protocol,
            ip_version: port.ip_version,
        }
    }

    fn restored(&self) -> Option<ServiceName> {
        let mut texts = self.texts.split('\0').map(Text::new);
        Some(ServiceName {
            namespace: texts.next()?,
            name: texts.next()?,
            port_name: texts.next()?,
            protocol: self.protocol,
            ip_version: self.ip_version,
        })
    }
}

/// For a value that the programs count in. An entry that is there is never written again.
#[derive(PartialEq)]
pub struct Presence;

impl Summary<i32> for Presence {
    fn of(_: &i32) -> Self {
        Self
    }

    fn restored(&self) -> Option<i32> {
        Some(0)
    }
}

/// The error for entries that a map has no room for. None of them has been written.
#[derive(Debug)]
pub struct Full {
    map: &'static str,
    capacity: usize,
}

impl fmt::Display for Full {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "map {} is full at {} entries", self.map, self.capacity)
    }
}

impl Error for Full {}

pub struct Mirror<K, V, Kept = V> {
    store: Box<dyn Store<K, V>>,
    entries: Sorted<K, Kept>,
    written: u64,
}

impl<K: Copy + Ord, V: Copy, Kept: Summary<V>> Mirror<K, V, Kept> {
    pub fn adopt(store: Box<dyn Store<K, V>>) -> Result<Self> {
        let mut found = Vec::new();
        if !store.is_new() {
            store.read(&mut |key, value| found.push((*key, Kept::of(value))))?;
        }
        found.sort_unstable_by_key(|it| it.0);
        let mut entries = Sorted::default();
        entries.extend(found);
        Ok(Self {
            entries,
            store,
            written: 0,
        })
    }

    pub fn entries(&self) -> &Sorted<K, Kept> {
        &self.entries
    }

    pub fn count(&self, range: impl RangeBounds<K>) -> usize {
        self.entries.range(range).count()
    }

    /// Whether `key` has a value, and another than this one.
    pub fn contradicts(&self, key: &K, value: &V) -> bool {
        self.entries
            .get(key)
            .is_some_and(|kept| *kept != Kept::of(value))
    }

    /// Writes or removes an entry, unless it is that way already.
    pub fn set(&mut self, key: K, value: Option<V>) -> Result<()> {
        match value {
            Some(value) => self.put([(key, value)]),
            None => self.remove([key]),
        }
    }

    /// Writes the entries that are not that way already, in order, up to the first that fails.
    pub fn put(&mut self, entries: impl IntoIterator<Item = (K, V)>) -> Result<()> {
        let is_news = |(key, value): &(K, V)| self.entries.get(key) != Some(&Kept::of(value));
        let (keys, values): (Vec<_>, Vec<_>) = entries.into_iter().filter(is_news).unzip();
        if keys.is_empty() {
            return Ok(());
        }
        let (map, capacity) = (self.store.name(), self.store.capacity());
        let room = capacity.saturating_sub(self.entries.len());
        let new = keys.iter().filter(|key| !self.entries.contains_key(key));
        if keys.len() > room && new.count() > room {
            return Err(Full { map, capacity }.into());
        }
        let (done, outcome) = self.store.put(&keys, &values);
        self.written += done as u64;
        self.entries
            .extend(keys.into_iter().zip(values.iter().map(Kept::of)).take(done));
        outcome
    }

    /// Likewise.
    pub fn remove(&mut self, keys: impl IntoIterator<Item = K>) -> Result<()> {
        let keys: Vec<_> = keys
            .into_iter()
            .filter(|key| self.entries.contains_key(key))
            .collect();
        if keys.is_empty() {
            return Ok(());
        }
        let (done, outcome) = self.store.remove(&keys);
        self.written += done as u64;
        for key in keys.iter().take(done) {
            self.entries.remove(key);
        }
        outcome
    }

    /// Within `range`, removes the entries that are not to be kept.
    pub fn retain(&mut self, range: impl RangeBounds<K>, keep: impl Fn(&K) -> bool) -> Result<()> {
        let keys = self.entries.range(range).map(|(key, _)| *key);
        self.remove(keys.filter(|key| !keep(key)).collect::<Vec<_>>())
    }

    /// Has the copy follow the kernel. Returns what it had for each key where the two differed.
    fn reread(&mut self) -> Result<Vec<(K, Option<Kept>)>> {
        let (mut equal, mut others) = (0, Vec::new());
        self.store.read(&mut |key, value| match Kept::of(value) {
            found if self.entries.get(key) == Some(&found) => equal += 1,
            found => others.push((*key, found)),
        })?;
        let mut lost = BTreeSet::new();
        if equal < self.entries.len() {
            lost.extend(self.entries.keys());
            self.store.read(&mut |key, _| _ = lost.remove(key))?;
        }
        let mut former: Vec<_> = lost
            .into_iter()
            .map(|key| (key, self.entries.remove(&key)))
            .collect();
        former.extend(
            others
                .into_iter()
                .map(|(key, found)| (key, self.entries.insert(key, found))),
        );
        Ok(former)
    }
}

/// What an audit of one map has found.
#[derive(Debug, PartialEq)]
pub struct Drift {
    pub map: &'static str,
    /// That somebody else has added, changed or removed.
    pub entries: u64,
    /// Whether the mirror alone could put them all right.
    pub is_repaired: bool,
}

/// A mirror of any type.
pub trait AnyMirror {
    fn len(&self) -> usize;
    /// How many writes there have been since the last call.
    fn take_written(&mut self) -> u64;
    /// Reads the map, and undoes what anybody else has done to it.
    fn audit(&mut self) -> Result<Drift>;
}

impl<K: Copy + Ord, V: Copy, Kept: Summary<V>> AnyMirror for Mirror<K, V, Kept> {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn take_written(&mut self) -> u64 {
        mem::take(&mut self.written)
    }

    fn audit(&mut self) -> Result<Drift> {
        let former = self.reread()?;
        let foreign = former
            .iter()
            .filter(|(_, kept)| kept.is_none())
            .map(|(key, _)| *key);
        let ours = former
            .iter()
            .filter_map(|(key, kept)| Some((*key, kept.as_ref()?.restored())));
        let is_repaired = self.remove(foreign).is_ok()
            & self
                .put(ours.clone().filter_map(|(key, value)| Some((key, value?))))
                .is_ok()
            & ours.into_iter().all(|(_, value)| value.is_some());
        Ok(Drift {
            map: self.store.name(),
            entries: former.len() as u64,
            is_repaired,
        })
    }
}
