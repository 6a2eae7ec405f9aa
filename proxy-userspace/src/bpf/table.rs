//! A typed handle on a pinned map.
//!
//! aya walks a map key by key, and starts over when its current key is deleted, which happens to
//! flows all the time. Batch reads walk buckets instead, and aya has none, so this module makes the
//! calls itself.

use std::{
    io,
    marker::PhantomData,
    os::fd::{AsFd as _, AsRawFd as _},
    path::Path,
    ptr,
    sync::Arc,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use aya::maps::{
    MapData,
    MapType::{Array, ArrayOfMaps, Hash, LpmTrie, LruHash},
};
use aya_obj::generated::bpf_cmd;
use bytemuck::Pod;
use nix::libc;

use super::{
    growth::Current,
    pins,
    syscall::{address, bpf},
};

const BATCH_BYTES: usize = 128 << 10;
/// A batch must hold the longest bucket.
const LEAST_BATCH: usize = 32;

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
    pub(super) map: Arc<Current>,
    pub name: &'static str,
    /// Of a map that grows, at its largest.
    pub capacity: u32,
    /// Whether this process has made the map, so that it has nothing from before. Even an empty
    /// map takes milliseconds to read.
    pub is_new: bool,
    entry: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Table<K, V> {
    pub fn open(name: &'static str) -> Result<Self> {
        Self::open_in(&pins::maps(), name)
    }

    pub fn open_in(folder: &Path, name: &'static str) -> Result<Self> {
        let path = folder.join(name);
        let map =
            MapData::from_pin(&path).with_context(|| format!("opening {}", path.display()))?;
        let info = map.info()?;
        ensure!(
            (info.key_size() as usize, info.value_size() as usize)
                == (size_of::<K>(), size_of::<V>())
                && matches!(
                    info.map_type()?,
                    Array | ArrayOfMaps | Hash | LpmTrie | LruHash
                ),
            "{} is not the map that this version of Sluice pins there",
            path.display(),
        );
        let map = Current::new(folder, name, map)?;
        Ok(Self {
            capacity: map.limit,
            map: Arc::new(map),
            name,
            is_new: false,
            entry: PhantomData,
        })
    }

    pub fn get(&self, key: &K) -> Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.call(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, Some(&mut value))?;
        Ok(found.then_some(value))
    }

    pub fn put(&self, key: &K, mut value: V) -> Result<()> {
        self.call(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, Some(&mut value))
            .map(drop)
    }

    /// Returns whether the entry was there. It never adds one.
    pub fn replace(&self, key: &K, mut value: V) -> Result<bool> {
        const ONLY_IF_PRESENT: u64 = 2;
        self.call_with(
            bpf_cmd::BPF_MAP_UPDATE_ELEM,
            key,
            Some(&mut value),
            ONLY_IF_PRESENT,
        )
    }

    /// Returns whether the entry was there.
    pub fn remove(&self, key: &K) -> Result<bool> {
        self.call(bpf_cmd::BPF_MAP_DELETE_ELEM, key, None)
    }

    fn call(&self, command: bpf_cmd, key: &K, value: Option<&mut V>) -> Result<bool> {
        self.call_with(command, key, value, 0)
    }

    fn call_with(
        &self,
        command: bpf_cmd,
        key: &K,
        value: Option<&mut V>,
        flags: u64,
    ) -> Result<bool> {
        let map = self.map.get();
        let mut arguments = ElementArguments {
            map: map.fd().as_fd().as_raw_fd(),
            key: address(key),
            value: value.map_or(0, |value| address(ptr::from_mut(value))),
            flags,
            ..ElementArguments::default()
        };
        // SAFETY: `open` has checked that the map's keys and values have the sizes of `K` and `V`.
        match unsafe { bpf(command, &mut arguments) } {
            Ok(_) => Ok(true),
            Err(error) if error.raw_os_error() == Some(libc::ENOENT) => Ok(false),
            Err(error) => Err(self.explain(error)),
        }
    }

    /// Writes the entries in order. Returns how many are written, and why the next one is not.
    pub fn put_all(&self, keys: &[K], values: &[V]) -> (usize, Result<()>) {
        let count = keys.len().min(values.len());
        let mut written = 0;
        loop {
            let (keys, values) = (&keys[written..count], &values[written..]);
            let (done, outcome) =
                Self::call_batch(&self.map.get(), bpf_cmd::BPF_MAP_UPDATE_BATCH, keys, values);
            written += done;
            let is_full = matches!(&outcome, Err(it) if it.raw_os_error() == Some(libc::E2BIG));
            match is_full.then(|| self.grow()) {
                Some(Ok(true)) => {}
                Some(Err(error)) => {
                    return (
                        written,
                        Err(error.context(format!("growing map {}", self.name))),
                    );
                }
                _ => return (written, outcome.map_err(|error| self.explain(error))),
            }
        }
    }

    /// Returns whether there is more room now. Only the thread that adds entries may call it.
    fn grow(&self) -> Result<bool> {
        let Some(larger) = self.map.larger()? else {
            return Ok(false);
        };
        self.scan_batches(|keys, values| {
            Ok(Self::call_batch(&larger, bpf_cmd::BPF_MAP_UPDATE_BATCH, keys, values).1?)
        })?;
        self.map.replace(larger.into()).map(|()| true)
    }

    /// Removes the entries in order. Returns how many are gone, and why the next one is not.
    pub fn remove_all(&self, keys: &[K]) -> (usize, Result<()>) {
        let mut gone = 0;
        loop {
            let (done, outcome) = Self::call_batch(
                &self.map.get(),
                bpf_cmd::BPF_MAP_DELETE_BATCH,
                &keys[gone..],
                &[],
            );
            gone += done;
            match outcome {
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => gone += 1,
                outcome => return (gone, outcome.map_err(|error| self.explain(error))),
            }
        }
    }

    /// An update needs a value for each key.
    fn call_batch(
        map: &MapData,
        command: bpf_cmd,
        keys: &[K],
        values: &[V],
    ) -> (usize, io::Result<()>) {
        let count = match u32::try_from(keys.len()) {
            Ok(0) => return (0, Ok(())),
            Ok(count) => count,
            Err(error) => return (0, Err(io::Error::other(error))),
        };
        let mut arguments = BatchArguments {
            keys: address(keys.as_ptr()),
            values: address(values.as_ptr()),
            count,
            map: map.fd().as_fd().as_raw_fd(),
            ..BatchArguments::default()
        };
        // SAFETY: The kernel only reads `count` keys, and as many values if it updates.
        match unsafe { bpf(command, &mut arguments) } {
            Ok(_) => (keys.len(), Ok(())),
            // A call that is refused outright leaves the count as it was.
            Err(error) => (arguments.count as usize % keys.len(), Err(error)),
        }
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.raw_os_error() {
            Some(libc::E2BIG | libc::ENOSPC) => {
                anyhow!("map {} is full at {} entries", self.name, self.capacity)
            }
            _ => anyhow!(error).context(format!("using map {}", self.name)),
        }
    }

    /// Visits every entry that is there throughout, once, in bounded memory.
    pub fn scan(&self, mut visit: impl FnMut(&K, &V) -> Result<()>) -> Result<()> {
        self.scan_batches(|keys, values| {
            keys.iter().zip(values).try_for_each(|it| visit(it.0, it.1))
        })
    }

    fn scan_batches(&self, mut visit: impl FnMut(&[K], &[V]) -> Result<()>) -> Result<()> {
        let batch = (BATCH_BYTES / size_of::<(K, V)>()).max(LEAST_BATCH);
        let (mut keys, mut values) = (vec![K::zeroed(); batch], vec![V::zeroed(); batch]);
        // A bucket's number or a key, by the type of map.
        let mut cursor = vec![0_u8; size_of::<K>().max(size_of::<u32>())];
        let (map, mut is_first) = (self.map.get(), true);
        loop {
            let cursor = address(cursor.as_mut_ptr());
            let mut arguments = BatchArguments {
                from: if is_first { 0 } else { cursor },
                next: cursor,
                keys: address(keys.as_mut_ptr()),
                values: address(values.as_mut_ptr()),
                count: batch.try_into()?,
                map: map.fd().as_fd().as_raw_fd(),
                ..BatchArguments::default()
            };
            // SAFETY: Both buffers hold `count` entries of the map's sizes, and the cursor one key.
            let is_last = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut arguments) } {
                Ok(_) => false,
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => true,
                Err(error) => {
                    return Err(error).with_context(|| format!("reading map {}", self.name));
                }
            };
            let count = batch.min(arguments.count as usize);
            visit(&keys[..count], &values[..count])?;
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
