//! The agent's side of the [table of young flows](proxy_common::young). Only the programs add to it.

use std::path::Path;

use anyhow::Result;
use proxy_common::{
    flow::Flow,
    net::Tuple,
    young::{BUCKETS, Bucket, Client, Record, WAYS},
};

use crate::bpf::mapped::{Mapped, update};

/// So many tags share one word of a bucket.
const PER_WORD: usize = 4;

pub struct Young {
    buckets: Mapped<Bucket>,
    records: Mapped<Record>,
}

impl Young {
    pub fn open_in(folder: &Path, [buckets, records]: [&'static str; 2]) -> Result<Self> {
        Ok(Self {
            buckets: Mapped::open_in(folder, buckets)?,
            records: Mapped::open_in(folder, records)?,
        })
    }

    /// A bucket's records, each with its way. One that is being replaced is left out.
    fn of(&self, bucket: u32) -> impl Iterator<Item = (usize, Record)> {
        let tags = self.buckets.get(bucket).tags.into_iter().enumerate();
        let used = tags.zip(bucket * WAYS..).filter(|&((_, tag), _)| tag != 0);
        used.map(|((way, _), slot)| (way, self.records.get(slot), self.records.get(slot)))
            .filter(|(_, first, again)| {
                first.flow.check == Flow::check_of(&first.key)
                    && (first.flow.check, first.flow.seed) == (again.flow.check, again.flow.seed)
            })
            .map(|(way, record, _)| (way, record))
    }

    pub fn all(&self) -> impl Iterator<Item = Record> {
        let buckets = (0..).take(BUCKETS);
        buckets.flat_map(|bucket| self.of(bucket).map(|(_, record)| record))
    }

    fn locate(&self, key: &Tuple) -> Option<(usize, Flow)> {
        let mut records = self.of(Client::of(&key.from()).bucket());
        records.find_map(|(way, record)| (record.key == *key).then_some((way, record.flow)))
    }

    pub fn find(&self, key: &Tuple) -> Option<Flow> {
        self.locate(key).map(|(_, flow)| flow)
    }

    /// Returns whether the flow was there, and is no more.
    pub fn remove_if(&self, key: &Tuple, is_over: impl Fn(&Flow) -> bool) -> bool {
        let client = Client::of(&key.from());
        let Some((way, _)) = self.locate(key).filter(|(_, flow)| is_over(flow)) else {
            return false;
        };
        // Another client's flow may have taken the slot meanwhile.
        let free = |mut tags: [u16; PER_WORD]| {
            if tags[way % PER_WORD] == client.tag() {
                tags[way % PER_WORD] = 0;
            }
            tags
        };
        let word = self.buckets.element(client.bucket()).get(way / PER_WORD);
        word.is_some_and(|word| update(word, free))
    }
}
