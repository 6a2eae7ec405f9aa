//! The verdict cache of `--fast-path=policy`. Its entries last a second, so its maps are not
//! pinned.

use aya_ebpf::{
    bindings::BPF_ANY,
    btf_maps::{Array, LruHashMap},
    macros::btf_map,
};
use proxy_common::{
    net::Tuple,
    verdict::{Pace, Pair, Verdict},
};

use crate::{
    bpf::maps::{Find as _, value},
    context::Context,
};

const PACE_BITS: u32 = 13;
/// Few trials wait at once, and every datagram looks here.
const BITS: u32 = 10;

#[btf_map(name = "verdicts")]
static VERDICTS: LruHashMap<Pair, Verdict, { 1 << 14 }> = LruHashMap::new();
#[btf_map(name = "paces")]
static PACES: Array<Pace, { 1 << PACE_BITS }> = Array::new();
/// Part of the digest of each answer that a trial waits for.
#[btf_map(name = "awaited")]
static AWAITED: Array<u32, { 1 << BITS }> = Array::new();

/// That of the context's pair.
#[inline(always)]
pub fn find(cx: &Context) -> Option<&'static Verdict> {
    VERDICTS.find(&cx.pair)
}

/// Files the context's verdict for its pair. It is replaced whole, so no reader sees half of one.
#[inline(always)]
pub fn file(cx: &Context) {
    let _ = VERDICTS.insert(&cx.pair, &cx.verdict, BPF_ANY.into());
}

#[inline(always)]
pub fn remove(cx: &Context) {
    let _ = VERDICTS.remove(&cx.pair);
}

/// Counts the context's packet as a new flow, and returns the number of its like shortly before.
#[inline(always)]
pub fn count_flow(cx: &Context) -> u32 {
    let mut like = cx.packet.tuple;
    like.source_port = 0;
    let digest = like.digest();
    let (place, client) = (
        (digest >> (u64::BITS - PACE_BITS)) as u32,
        (digest >> 32 & 0xffff) as u16,
    );
    value(PACES.get_ptr_mut(place)).map_or(0, |pace| pace.count(client, cx.now))
}

#[inline(always)]
fn place_of(answer: &Tuple) -> Option<(&'static mut u32, u32)> {
    let digest = answer.digest();
    let place = value(AWAITED.get_ptr_mut((digest >> (u64::BITS - BITS)) as u32))?;
    Some((
        place,
        (digest >> (u32::BITS - BITS) & 0xffff_ffff) as u32 | 1,
    ))
}

#[inline(always)]
pub fn await_answer(answer: &Tuple) {
    if let Some((place, mark)) = place_of(answer) {
        *place = mark;
    }
}

/// Whether a trial waits for a packet with this tuple. It then waits no longer.
#[inline(always)]
pub fn take_awaited(tuple: &Tuple) -> bool {
    let found = place_of(tuple).filter(|(place, mark)| **place == *mark);
    found.map(|(place, _)| *place = 0).is_some()
}
