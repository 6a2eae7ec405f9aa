//! A typed handle on a pinned map.
//!
//! aya walks a map key by key, and starts over when the key it holds is deleted, as flows always
//! are. Batch reads walk buckets instead, and aya has none, so this makes the calls itself.

use std::{
    marker::PhantomData,
    os::fd::{AsFd as _, AsRawFd as _},
    ptr,
    sync::Arc,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::maps::{
    MapData,
    MapType::{Array, Hash, LpmTrie, LruHash},
};
use bytemuck::Pod;
use nix::libc;

use super::{
    pins,
    syscall::{address, bpf},
};

const LOOKUP: libc::c_int = 1;
const UPDATE: libc::c_int = 2;
const DELETE: libc::c_int = 3;
const LOOKUP_BATCH: libc::c_int = 24;
const BATCH: usize = 2048;

#[derive(Default)]
#[repr(C)]
struct ElementArguments {
    map: i32,
    padding: u32,
    key: usize,
    value: usize,
    flags: u64,
}

#[derive(Default)]
#[repr(C)]
struct BatchArguments {
    from: usize,
    next: usize,
    keys: usize,
    values: usize,
    count: u32,
    map: i32,
    flags: [u64; 2],
}

/// Not for per-CPU maps, whose values have another size in user space.
#[derive(Clone)]
pub struct Table<K, V> {
    map: Arc<MapData>,
    pub name: &'static str,
    pub capacity: u32,
    entry: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn open(name: &'static str) -> Result<Self> {
        let path = pins::maps().join(name);
        let map =
            MapData::from_pin(&path).with_context(|| format!("opening {}", path.display()))?;
        let info = map.info()?;
        ensure!(
            (info.key_size() as usize, info.value_size() as usize)
                == (size_of::<K>(), size_of::<V>())
                && matches!(info.map_type()?, Array | Hash | LpmTrie | LruHash),
            "{} is not the map that this version of Sluice pins there",
            path.display(),
        );
        Ok(Self {
            map: Arc::new(map),
            name,
            capacity: info.max_entries(),
            entry: PhantomData,
        })
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.call(LOOKUP, key, Some(&mut value))?;
        Ok(found.then_some(value))
    }

    pub fn put(&self, key: &K, mut value: V) -> Result<()> {
        self.call(UPDATE, key, Some(&mut value)).map(drop)
    }

    /// Gives whether the entry was there.
    pub fn remove(&self, key: &K) -> Result<bool> {
        self.call(DELETE, key, None)
    }

    fn call(&self, command: libc::c_int, key: &K, value: Option<&mut V>) -> Result<bool> {
        let mut arguments = ElementArguments {
            map: self.map.fd().as_fd().as_raw_fd(),
            key: address(key),
            value: value.map_or(0, |value| address(ptr::from_mut(value))),
            ..ElementArguments::default()
        };
        // SAFETY: `open` has checked that the map's keys and values have the sizes of `K` and `V`.
        match unsafe { bpf(command, &mut arguments) } {
            Ok(_) => Ok(true),
            Err(error) => match error.raw_os_error() {
                Some(libc::ENOENT) => Ok(false),
                Some(libc::E2BIG | libc::ENOSPC) => Err(anyhow!(
                    "map {} is full at {} entries",
                    self.name,
                    self.capacity
                )),
                _ => Err(error).with_context(|| format!("using map {}", self.name)),
            },
        }
    }

    /// Visits every entry that is there throughout, once, in bounded memory.
    pub fn scan(&self, mut visit: impl FnMut(&K, &V) -> Result<()>) -> Result<()> {
        let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
        // A bucket's number or a key, by the type of map.
        let mut cursor = vec![0_u8; size_of::<K>().max(size_of::<u32>())];
        let mut is_first = true;
        loop {
            let cursor = address(cursor.as_mut_ptr());
            let mut arguments = BatchArguments {
                from: if is_first { 0 } else { cursor },
                next: cursor,
                keys: address(keys.as_mut_ptr()),
                values: address(values.as_mut_ptr()),
                count: BATCH.try_into()?,
                map: self.map.fd().as_fd().as_raw_fd(),
                ..BatchArguments::default()
            };
            // SAFETY: Both buffers hold `count` entries of the map's sizes, and the cursor one key.
            let is_last = match unsafe { bpf(LOOKUP_BATCH, &mut arguments) } {
                Ok(_) => false,
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
                Err(error) => {
                    return Err(error).with_context(|| format!("reading map {}", self.name));
                }
            };
            for (key, value) in keys.iter().zip(&values).take(arguments.count as usize) {
                visit(key, value)?;
            }
            if is_last {
                return Ok(());
            }
            is_first = false;
        }
    }

    pub fn entries<C: Default + Extend<(K, V)>>(&self) -> Result<C> {
        let mut entries = C::default();
        self.scan(|key, value| {
            entries.extend([(*key, *value)]);
            Ok(())
        })?;
        Ok(entries)
    }

    pub fn usage(&self) -> Result<Usage> {
        let mut entries = 0;
        self.scan(|_, _| {
            entries += 1;
            Ok(())
        })?;
        Ok(Usage {
            name: self.name,
            entries,
            capacity: self.capacity,
        })
    }
}

#[derive(serde::Serialize)]
pub struct Usage {
    pub name: &'static str,
    pub entries: u32,
    pub capacity: u32,
}
