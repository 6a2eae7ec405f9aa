//! A pinned array, mapped into the agent's memory. The programs write it concurrently, so the agent
//! needs atomic operations, which `bpf(2)` does not offer.

use std::{
    marker::PhantomData,
    os::fd::AsFd as _,
    path::Path,
    slice,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use anyhow::{Context as _, Result};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::table::Table;

pub struct Mapped<V> {
    memory: MmapRaw,
    element: PhantomData<V>,
}

impl<V: Pod> Mapped<V> {
    const WORDS: usize = size_of::<V>() / size_of::<u64>();

    pub fn open_in(folder: &Path, name: &'static str) -> Result<Self> {
        const { assert!(size_of::<V>().is_multiple_of(size_of::<u64>())) };
        let table = Table::<u32, V>::open_in(folder, name)?;
        let memory = MmapOptions::new()
            .len(table.capacity as usize * size_of::<V>())
            .map_raw(&table.map.get().fd().as_fd())
            .with_context(|| format!("mapping map {name}"))?;
        Ok(Self {
            memory,
            element: PhantomData,
        })
    }

    pub fn words(&self) -> &[AtomicU64] {
        let length = self.memory.len() / size_of::<u64>();
        // SAFETY: The mapping is that long, begins on a page, and lives as long as `self`. Any bits
        // are a valid number, and this process touches them only atomically.
        unsafe { slice::from_raw_parts(self.memory.as_ptr().cast::<()>().cast(), length) }
    }

    /// The words of one element, or none beyond the end.
    pub fn element(&self, index: u32) -> &[AtomicU64] {
        let mut elements = self.words().chunks_exact(Self::WORDS);
        elements.nth(index as usize).unwrap_or_default()
    }

    /// A program may write the element between two of its words.
    pub fn get(&self, index: u32) -> V {
        let mut value = V::zeroed();
        let places = bytemuck::bytes_of_mut(&mut value).chunks_exact_mut(size_of::<u64>());
        for (place, word) in places.zip(self.element(index)) {
            place.copy_from_slice(&word.load(SeqCst).to_ne_bytes());
        }
        value
    }
}

/// Replaces a word by what `change` makes of it. Returns whether that is something else.
pub fn update<T: Pod>(word: &AtomicU64, change: impl Fn(T) -> T) -> bool {
    let changed = |old| Some(bytemuck::cast(change(bytemuck::cast(old)))).filter(|&new| new != old);
    word.fetch_update(SeqCst, SeqCst, changed).is_ok()
}
