//! The maps that the agent pins, each under its name here, and safe access to them. A map that is
//! not pinned is declared where it is used.

use core::intrinsics::{AtomicOrdering, atomic_or, atomic_xadd, atomic_xchg};

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf, lpm_trie::Key,
    },
    macros::btf_map,
};
use bytemuck::Pod;
use proxy_common::{
    balance::MaglevPage,
    counter::{self, Counter},
    fast::FastEntry,
    filter::{CONNTRACK_WORDS, FAST_WORDS},
    flow::{Flow, InUse, ReverseEntry},
    net::{Address, Datagram, DatagramKey, L4Addr, Tuple},
    node::{AddressRole, Attachment, Device, DeviceRole, Settings},
    observe::{Event, Lease, ServiceStats},
    request::{Ask, Request},
    service::{
        BackendKey, EndpointStatus, Frontend, Service, ServiceId, ServiceName, Slot, Target,
    },
    young::{self, Bucket, Record},
};

use crate::bpf::tiers::Tiers;

/// A hash map that takes memory for the entries it has, not for those it might have.
pub type Sparse<K, V, const MAX: usize> = HashMap<K, V, MAX, { BPF_F_NO_PREALLOC as usize }>;

/// An array that the agent maps into its memory, and changes with atomic operations.
pub type Shared<V, const LENGTH: usize> = Array<V, LENGTH, { BPF_F_MMAPABLE as usize }>;

/// Leads to a hash map that the agent replaces with a larger one when it is full.
pub type Growing<K, V> = ArrayOfMaps<Sparse<K, V, 1>, 1>;

/// Declares such a reference, and the map that it leads to at first.
macro_rules! growing {
    ($(#[$doc:meta])* $it:ident $reference:literal => $name:literal: $key:ty, $value:ty, $first:expr) => {
        $(#[$doc])*
        #[btf_map(name = $reference)]
        pub static $it: Growing<$key, $value> = Growing::new();
        const _: () = {
            #[btf_map(name = $name)]
            static FIRST: Sparse<$key, $value, $first> = Sparse::new();
        };
    };
}

/// Stands for a size that the agent sets when it creates the map.
pub const SIZED_AT_LOAD: usize = 1;
const MAX_SERVICE_PORTS: usize = 1 << 16;
const MAX_FRONTENDS: usize = 1 << 17;
const MAX_DEVICES: usize = 1 << 13;
/// The first sizes of the growing maps that every cluster fills, and of those that few do.
const MANY: usize = 1 << 14;
const FEW: usize = 1 << 10;

// Written by the agent.

#[btf_map(name = "layout")]
static LAYOUT: Array<u32, 1> = Array::new();
#[btf_map(name = "settings")]
pub static SETTINGS: Array<Settings, 1> = Array::new();
#[btf_map(name = "devices")]
pub static DEVICES: Sparse<u32, Device, MAX_DEVICES> = Sparse::new();
#[btf_map(name = "attachments")]
static ATTACHMENTS: Sparse<u32, Attachment, MAX_DEVICES> = Sparse::new();
#[btf_map(name = "addresses")]
static ADDRESSES: Sparse<Address, AddressRole, MAX_FRONTENDS> = Sparse::new();
#[btf_map(name = "frontends")]
pub static FRONTENDS: Sparse<L4Addr, Frontend, MAX_FRONTENDS> = Sparse::new();
#[btf_map(name = "services")]
pub static SERVICES: Sparse<ServiceId, Service, MAX_SERVICE_PORTS> = Sparse::new();
#[btf_map(name = "service_names")]
static SERVICE_NAMES: Sparse<ServiceId, ServiceName, MAX_SERVICE_PORTS> = Sparse::new();
growing!(BACKENDS "backends_ref" => "backends": Slot, L4Addr, MANY);
growing!(ENDPOINTS "endpoints_ref" => "endpoints": BackendKey, EndpointStatus, MANY);
growing!(
    /// The sockets of all Services' endpoints.
    TARGETS "targets_ref" => "targets": L4Addr, Target, MANY
);
#[btf_map(name = "ranges")]
static RANGES: LpmTrie<InRange, u8, MAX_FRONTENDS> = LpmTrie::new();
growing!(MAGLEV "maglev_ref" => "maglev": Slot, MaglevPage, FEW);
growing!(
    /// The address of the node that an endpoint is on, for Services with direct server return.
    BACKEND_NODES "homes_ref" => "homes": BackendKey, Address, FEW
);
/// The addresses of the cluster's nodes, as a set, while any Service has direct server return.
#[btf_map(name = "nodes")]
pub static NODES: Sparse<Address, u8, MAX_SERVICE_PORTS> = Sparse::new();
/// The devices that had their programs before the last dump of conntrack, as a set.
#[btf_map(name = "surveyed")]
pub static SURVEYED: Sparse<u32, u8, MAX_DEVICES> = Sparse::new();

// Written by the CLI.

#[btf_map(name = "listeners")]
pub static LISTENERS: Array<Lease, 2> = Array::new();

// Written by the programs.

growing!(
    /// An endpoint's live flows, under least-connections. The agent adds the entries.
    LOADS "loads_ref" => "loads": BackendKey, i32, FEW
);
/// The CPUs share it, since a copy for each would take 128 KiB while nobody listens.
#[btf_map(name = "tallies")]
pub static SERVICE_STATS: LruHashMap<ServiceId, ServiceStats, 4096> = LruHashMap::new();
#[btf_map(name = "events")]
pub static EVENTS: RingBuf<Event, { 1 << 18 }> = RingBuf::new();

#[btf_map(name = "requests")]
pub static REQUESTS: RingBuf<Request, { 1 << 18 }> = RingBuf::new();

#[btf_map(name = "fast")]
pub static FAST: Sparse<Tuple, FastEntry, SIZED_AT_LOAD> = Sparse::new();
#[btf_map(name = "flows")]
static KEPT_FLOWS: Sparse<Tuple, Flow, SIZED_AT_LOAD> = Sparse::new();
#[btf_map(name = "flows_lru")]
static SPENT_FLOWS: LruHashMap<Tuple, Flow, SIZED_AT_LOAD> = LruHashMap::new();
#[btf_map(name = "claims")]
static KEPT_REVERSE: Sparse<Tuple, ReverseEntry, SIZED_AT_LOAD> = Sparse::new();
#[btf_map(name = "claims_lru")]
static SPENT_REVERSE: LruHashMap<Tuple, ReverseEntry, SIZED_AT_LOAD> = LruHashMap::new();
#[btf_map(name = "young_buckets")]
pub static YOUNG_BUCKETS: Shared<Bucket, { young::BUCKETS }> = Shared::new();
#[btf_map(name = "young_flows")]
pub static YOUNG_FLOWS: Shared<Record, { young::SLOTS }> = Shared::new();
#[btf_map(name = "in_use")]
pub static IN_USE: Shared<InUse, 1> = Shared::new();
/// The tuples that conntrack may have.
#[btf_map(name = "ct_filter")]
pub static CT_FILTER: Shared<u64, CONNTRACK_WORDS> = Shared::new();
/// The tuples that `fast` may have.
#[btf_map(name = "fast_filter")]
pub static FAST_FILTER: Shared<u64, FAST_WORDS> = Shared::new();
#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<DatagramKey, Datagram, 4096> = LruHashMap::new();
#[btf_map(name = "counters")]
static COUNTERS: PerCpuArray<u64, { counter::SLOTS }> = PerCpuArray::new();

pub static FLOWS: Tiers<Flow> = Tiers::new(&KEPT_FLOWS, &SPENT_FLOWS);
pub static REVERSE: Tiers<ReverseEntry> = Tiers::new(&KEPT_REVERSE, &SPENT_REVERSE);

/// A [`proxy_common::service::Range`] after its prefix length.
#[repr(C)]
struct InRange {
    service: ServiceId,
    address: [u32; 4],
}

#[inline(always)]
pub fn is_in_range(service: ServiceId, address: &Address) -> bool {
    const WHOLE_KEY: u32 = u32::BITS + u128::BITS;
    let address = bytemuck::cast(*address);
    let key = Key::new(WHOLE_KEY, InRange { service, address });
    RANGES.get(&key).is_some()
}

#[inline(always)]
pub fn role_of(address: &Address) -> AddressRole {
    ADDRESSES.find(address).copied().unwrap_or_default()
}

#[inline(always)]
pub fn role_of_device(device: u32) -> DeviceRole {
    DEVICES
        .find(&device)
        .map(|found| found.role)
        .unwrap_or_default()
}

#[inline(always)]
pub fn ask_agent(ask: Ask, tuple: &Tuple) {
    if let Some(mut slot) = REQUESTS.reserve(0) {
        slot.write(Request { tuple: *tuple, ask });
        slot.submit(0);
    }
}

#[inline(always)]
pub fn count(counter: Counter) {
    count_many(counter, 1);
}

#[inline(always)]
pub fn count_many(counter: Counter, packets: u64) {
    if let Some(count) = value(COUNTERS.get_ptr_mut(counter as u32)) {
        *count += packets;
    }
}

/// Adds to a number that CPUs share, and returns what it was before.
#[inline(always)]
pub fn fetch_add<T: Pod>(shared: &mut T, more: T) -> T {
    // SAFETY: A reference is valid and aligned. `AtomicU32` has no `fetch_add` on this target.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(shared, more) }
}

#[inline(always)]
pub fn set_bits(shared: &mut u64, bits: u64) {
    // SAFETY: As for `fetch_add`.
    unsafe { atomic_or::<_, _, { AtomicOrdering::SeqCst }>(shared, bits) };
}

#[inline(always)]
pub fn swap(shared: &mut u32, next: u32) -> u32 {
    // SAFETY: As for `fetch_add`.
    unsafe { atomic_xchg::<_, { AtomicOrdering::SeqCst }>(shared, next) }
}

/// What a lookup found, as a reference that is good until the program returns.
#[inline(always)]
pub fn value<V: Pod>(found: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: The kernel keeps a value's memory, aligned and of its type, for the rest of this
    // run, and no reference outlives a run. Another CPU may write it meanwhile, or even delete the
    // entry and have the memory used for another. But `V` is valid with any bits,
    // and the verifier checks each access whatever is read.
    found.map(|pointer| unsafe { &mut *pointer })
}

pub trait Find<K, V: 'static> {
    fn find_mut(&self, key: &K) -> Option<&'static mut V>;

    #[inline(always)]
    fn find(&self, key: &K) -> Option<&'static V> {
        self.find_mut(key).map(|found| &*found)
    }
}

impl<K, V: Pod, const MAX: usize> Find<K, V> for Sparse<K, V, MAX> {
    #[inline(always)]
    fn find_mut(&self, key: &K) -> Option<&'static mut V> {
        value(self.get_ptr_mut(key))
    }
}

impl<K, V: Pod> Find<K, V> for Growing<K, V> {
    #[inline(always)]
    fn find_mut(&self, key: &K) -> Option<&'static mut V> {
        value(self.get_value_ptr_mut(0, key))
    }
}

impl<K, V: Pod, const MAX: usize> Find<K, V> for LruHashMap<K, V, MAX> {
    #[inline(always)]
    fn find_mut(&self, key: &K) -> Option<&'static mut V> {
        value(self.get_ptr_mut(key))
    }
}
