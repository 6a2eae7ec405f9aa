//! The maps, and what helps the verifier.

pub mod global;
pub mod maps;
pub mod repeat;
pub mod tiers;

use core::{ptr, slice};

use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_jiffies64, bpf_ktime_get_coarse_ns};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use proxy_common::time::Instant;

pub fn random() -> u32 {
    // SAFETY: The helper takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

pub fn now() -> Instant {
    // SAFETY: The helper takes no arguments.
    Instant::from_nanos(unsafe { bpf_ktime_get_coarse_ns() })
}

pub fn tick() -> u64 {
    // SAFETY: The helper takes no arguments.
    unsafe { bpf_jiffies64() }
}

/// Reads `check` after all that the program has read so far.
///
/// The kernel may give a deleted entry's memory to another while a program still reads it. An
/// entry that starts with a digest of its key shows that, since its start is overwritten first.
#[inline(always)]
pub fn read_last<T: Copy>(check: &T) -> T {
    *core::hint::black_box(check)
}

/// Copies word by word, in order. An assignment would go by way of the stack, in any order.
#[inline(always)]
pub fn copy<T: Pod>(to: &mut T, from: &T) {
    let to = cast_slice_mut::<_, u64>(slice::from_mut(to));
    for (to, from) in to.iter_mut().zip(cast_slice(slice::from_ref(from))) {
        // SAFETY: Both are references.
        unsafe { ptr::write_volatile(to, ptr::read_volatile(from)) };
    }
}
