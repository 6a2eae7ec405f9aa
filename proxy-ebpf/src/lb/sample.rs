//! Leaves a few of each backend's flows to the nftables table, which samples them for failover.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use proxy_common::time::Instant;

use crate::{bpf::maps::value, context::Context};

/// In milliseconds.
const PERIOD: u32 = 50;
const BITS: u32 = 12;

/// Backends that share a place share its samples.
#[btf_map(name = "sampled_at")]
static SAMPLED_AT: Array<Instant, { 1 << BITS }> = Array::new();

/// Whether the flow with the context's choice is to take the kernel path.
#[inline(always)]
pub fn is_due(cx: &Context) -> bool {
    due(cx).is_some()
}

/// The same, for the program that has the last word on it.
#[inline(always)]
pub fn take(cx: &Context) -> bool {
    due(cx).map(|last| *last = cx.now).is_some()
}

#[inline(always)]
fn due(cx: &Context) -> Option<&'static mut Instant> {
    const SPREAD: u32 = 0x9e37_79b9;
    if !cx.choice.fails_over {
        return None;
    }
    let first = cx.choice.service.id.wrapping_mul(SPREAD) >> (u32::BITS - BITS);
    let place = first.wrapping_add(cx.choice.index) % (1 << BITS);
    value(SAMPLED_AT.get_ptr_mut(place))
        .filter(|last| cx.now.millis.wrapping_sub(last.millis) >= PERIOD)
}
