//! The flow table: the young flows, and the other records with their reverse entries, each in two
//! hash maps.
//!
//! Nothing else in the agent touches those maps, so the programs' rules for them hold here too.

mod young;

use std::path::Path;

use anyhow::Result;
use proxy_common::{
    flow::{Flow, InUse, Mode, ReverseEntry},
    net::Tuple,
    young::SLOTS,
};

use self::young::Young;
use super::{
    mapped::{Mapped, update},
    now,
    table::{Table, Usage},
};

/// In each pair, the map that never evicts comes first.
pub struct FlowTable {
    records: [Table<Tuple, Flow>; 2],
    reverse: [Table<Tuple, ReverseEntry>; 2],
    young: Young,
    in_use: Mapped<InUse>,
}

impl FlowTable {
    pub const NAMES: [&str; 5] = ["flows", "flows_lru", "claims", "claims_lru", "in_use"];
    /// These have one size, whatever `--max-flows` is.
    pub const YOUNG: [&str; 2] = ["young_buckets", "young_flows"];

    pub fn open_in(folder: &Path) -> Result<Self> {
        let [flows, flows_lru, claims, claims_lru, in_use] = Self::NAMES;
        Ok(Self {
            records: [
                Table::open_in(folder, flows)?,
                Table::open_in(folder, flows_lru)?,
            ],
            reverse: [
                Table::open_in(folder, claims)?,
                Table::open_in(folder, claims_lru)?,
            ],
            young: Young::open_in(folder, Self::YOUNG)?,
            in_use: Mapped::open_in(folder, in_use)?,
        })
    }

    pub fn capacity(&self) -> u32 {
        self.records[0].capacity
    }

    /// Starts with the records that are never evicted.
    pub fn usage(&self) -> Result<[Usage; 5]> {
        let ([flows, flows_lru], [claims, claims_lru]) = (&self.records, &self.reverse);
        Ok([
            flows.usage()?,
            flows_lru.usage()?,
            claims.usage()?,
            claims_lru.usage()?,
            Usage {
                name: Self::YOUNG[1],
                // The others' slots are free for the taking.
                entries: (self
                    .young
                    .all()
                    .filter(|it| it.flow.must_be_kept(it.key.protocol))
                    .count())
                .try_into()?,
                capacity: SLOTS.try_into()?,
            },
        ])
    }

    pub fn find(&self, key: &Tuple) -> Result<Option<Flow>> {
        if let Some(flow) = self.young.find(key) {
            return Ok(Some(flow));
        }
        // A record that is moving between the maps can slip past one search, but not two.
        for table in self.records.iter().chain(&self.records) {
            if let Some(flow) = table.get(key)? {
                return Ok(Some(flow));
            }
        }
        Ok(None)
    }

    pub fn scan(&self, mut visit: impl FnMut(&Tuple, &Flow) -> Result<()>) -> Result<()> {
        if self.in_use().has_hashed() {
            self.records[1].scan(&mut visit)?;
        }
        self.scan_unless_spent(visit)
    }

    /// Leaves out the records that may be evicted.
    pub fn scan_kept(&self, mut visit: impl FnMut(&Tuple, &Flow) -> Result<()>) -> Result<()> {
        self.scan_unless_spent(|key, flow| {
            if flow.must_be_kept(key.protocol) {
                visit(key, flow)?;
            }
            Ok(())
        })
    }

    fn scan_unless_spent(&self, mut visit: impl FnMut(&Tuple, &Flow) -> Result<()>) -> Result<()> {
        // Even an empty hash map takes milliseconds to read.
        if self.in_use().has_hashed() {
            self.records[0].scan(&mut visit)?;
        }
        self.young.all().try_for_each(|it| visit(&it.key, &it.flow))
    }

    /// Scans every record, and lets the programs stop looking for the kinds that have gone.
    pub fn sweep(&self, mut visit: impl FnMut(&Tuple, &Flow) -> Result<()>) -> Result<()> {
        let mut found = InUse::default();
        self.scan(|key, flow| {
            found.insert(key, flow);
            visit(key, flow)
        })?;
        self.change_in_use(|in_use| in_use.swept(found));
        Ok(())
    }

    /// Has the programs look for records of this kind.
    pub fn announce(&self, key: &Tuple, flow: &Flow) {
        self.change_in_use(|mut in_use| {
            in_use.insert(key, flow);
            in_use
        });
    }

    /// Adds or replaces a record, in the hash map that its mode names. Its reverse entry comes
    /// first, and it is added to one map before it leaves the other.
    pub fn insert(&self, key: &Tuple, flow: &Flow) -> Result<()> {
        self.announce(key, flow);
        let tier = usize::from(!flow.mode.contains(Mode::KEPT));
        if let Some(reply) = flow.reverse_key(key) {
            self.reverse[tier].put(&reply, ReverseEntry::new(key, flow.opened_at))?;
            self.reverse[1 - tier].remove(&reply)?;
        }
        self.records[tier].put(key, *flow)?;
        self.records[1 - tier].remove(key).map(drop)
    }

    /// Ends the flow at `key`, if it `is_over` when read just now. Returns whether it did.
    pub fn remove_if(&self, key: &Tuple, is_over: impl Fn(&Flow) -> bool) -> Result<bool> {
        if self.young.remove_if(key, &is_over) {
            return Ok(true);
        }
        for table in &self.records {
            if let Some(flow) = table.get(key)?.filter(&is_over)
                && table.remove(key)?
            {
                flow.reverse_key(key)
                    .map(|reply| self.free_if_left_over(&reply))
                    .transpose()?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Removes the reverse entries whose flows have gone. The map that evicts recycles its own.
    pub fn free_left_overs(&self) -> Result<()> {
        self.reverse[0].scan(|reply, _| self.free_if_left_over(reply))
    }

    fn free_if_left_over(&self, reply: &Tuple) -> Result<()> {
        for table in &self.reverse {
            if let Some(entry) = table.get(reply)?
                && !entry.is_new(now()?)
                && !self
                    .find(&entry.key)?
                    .is_some_and(|flow| flow.answers_to(reply))
                && table.get(reply)? == Some(entry)
            {
                table.remove(reply)?;
            }
        }
        Ok(())
    }

    fn in_use(&self) -> InUse {
        self.in_use.get(0)
    }

    fn change_in_use(&self, change: impl Fn(InUse) -> InUse) {
        for word in self.in_use.words() {
            update(word, &change);
        }
    }
}
