//! One table in two maps: one that never evicts, and one that evicts its least recently used entry.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    btf_maps::{LruHashMap, PerCpuArray},
    macros::btf_map,
};
use bytemuck::Pod;
use proxy_common::net::Tuple;

use crate::bpf::{
    self,
    maps::{SIZED_AT_LOAD, Sparse, value},
};

type Kept<V> = Sparse<Tuple, V, SIZED_AT_LOAD>;
type Spent<V> = LruHashMap<Tuple, V, SIZED_AT_LOAD>;

const E2BIG: i32 = 7;

/// The tick in which this CPU last found a map that never evicts to be full.
#[btf_map(name = "full_in")]
static FULL_IN: PerCpuArray<u64, 1> = PerCpuArray::new();

/// In a flood of new flows, most of the time would go into insertions that fail.
#[inline(always)]
pub fn were_just_full() -> bool {
    FULL_IN.get(0) == Some(&bpf::tick())
}

/// An entry on the move is added before it is removed, so it is always in at least one map.
pub struct Tiers<V: 'static> {
    kept: &'static Kept<V>,
    spent: &'static Spent<V>,
}

impl<V: Pod> Tiers<V> {
    pub const fn new(kept: &'static Kept<V>, spent: &'static Spent<V>) -> Self {
        Self { kept, spent }
    }

    #[inline(always)]
    pub fn find(&self, key: &Tuple) -> Option<&'static mut V> {
        value(
            self.kept
                .get_ptr_mut(key)
                .or_else(|| self.spent.get_ptr_mut(key)),
        )
    }

    #[inline(always)]
    pub fn has_kept(&self, key: &Tuple) -> bool {
        self.kept.get_ptr_mut(key).is_some()
    }

    /// Fails if the key is taken in that map, or if the one that never evicts is full.
    #[inline(always)]
    pub fn add(&self, key: &Tuple, entry: &V, is_kept: bool) -> bool {
        if is_kept {
            let outcome = self.kept.insert(key, entry, BPF_NOEXIST.into());
            if outcome == Err(-E2BIG)
                && let Some(tick) = value(FULL_IN.get_ptr_mut(0))
            {
                *tick = bpf::tick();
            }
            outcome.is_ok()
        } else {
            self.spent.insert(key, entry, BPF_NOEXIST.into()).is_ok()
        }
    }

    /// Puts `entry` into one map, and takes its key out of the other. Fails for want of room.
    #[inline(always)]
    pub fn refile(&self, key: &Tuple, entry: &V, is_kept: bool) -> bool {
        let put = || {
            if is_kept {
                self.kept.insert(key, entry, BPF_ANY.into()).is_ok()
            } else {
                self.spent.insert(key, entry, BPF_ANY.into()).is_ok()
            }
        };
        if !put() {
            return false;
        }
        let _ = if is_kept {
            self.spent.remove(key)
        } else {
            self.kept.remove(key)
        };
        // Another CPU may be moving it the other way, and have removed the copy that was just put.
        let is_there = if is_kept {
            self.has_kept(key)
        } else {
            self.spent.get_ptr_mut(key).is_some()
        };
        is_there || self.kept.insert(key, entry, BPF_ANY.into()).is_ok()
    }

    #[inline(always)]
    pub fn remove(&self, key: &Tuple) {
        let _ = self.kept.remove(key);
        let _ = self.spent.remove(key);
    }
}
