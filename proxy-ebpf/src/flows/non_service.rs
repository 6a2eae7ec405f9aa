//! A cache, for each CPU, of the tuples that belong to no Service. A packet with one of them costs
//! no hash lookup, and only its tuple is parsed. An entry is valid for the epoch in which it was
//! made.

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use bytemuck::{Pod, Zeroable};
use proxy_common::net::Tuple;

use crate::{
    bpf::maps::{SETTINGS, value},
    context::Context,
};

const BITS: u32 = 10;

#[btf_map(name = "non_service")]
static NON_SERVICE: PerCpuArray<Note, { 1 << BITS }> = PerCpuArray::new();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    tuple: [u64; 5],
    epoch: u64,
}

#[inline(always)]
fn place(tuple: &Tuple) -> Option<&'static mut Note> {
    value(NON_SERVICE.get_ptr_mut((tuple.digest() >> (u64::BITS - BITS)) as u32))
}

#[inline(always)]
pub fn has(tuple: &Tuple) -> bool {
    place(tuple).is_some_and(|note| {
        // By words, which takes half the comparisons that fields do.
        let mut pairs = note.tuple.into_iter().zip(tuple.words());
        pairs.all(|(noted, seen)| noted == seen)
            && SETTINGS
                .get(0)
                .is_some_and(|now| note.epoch == now.epochs.services.into())
    })
}

#[inline(always)]
pub fn add(cx: &Context) {
    if let Some(note) = place(&cx.packet.tuple) {
        note.tuple = cx.packet.tuple.words();
        note.epoch = cx.settings.epochs.services.into();
    }
}
