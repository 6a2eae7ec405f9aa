//! A cache, for each CPU, of the tuples that belong to no Service. A packet with one of them costs
//! no hash lookup, and only its tuple is parsed. An entry is valid for the epoch in which it was
//! made.

use core::hint::black_box;

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use bytemuck::{Pod, Zeroable};
use proxy_common::net::Tuple;

use crate::{
    bpf::maps::{SETTINGS, value},
    context::{Context, NON_SERVICE_BITS},
};

#[btf_map(name = "non_service")]
static NON_SERVICE: PerCpuArray<Note, { 1 << NON_SERVICE_BITS }> = PerCpuArray::new();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    tuple: [u64; 5],
    epoch: u64,
}

/// A tuple's index in the map, and its tag in the context.
#[inline(always)]
fn place(tuple: &Tuple) -> (u32, u8) {
    let digest = black_box(tuple.digest());
    let [.., tag, _, _] = digest.to_le_bytes();
    ((digest >> (u64::BITS - NON_SERVICE_BITS)) as u32, tag)
}

/// Whether the context's packet is known to be no Service's.
#[inline(always)]
pub fn has(cx: &Context) -> bool {
    let tuple = &cx.packet.tuple;
    let (index, tag) = place(tuple);
    cx.non_service_tags.get(index as usize) == Some(&tag)
        && NON_SERVICE.get(index).is_some_and(|note| {
            // By words, which takes half the comparisons that fields do.
            let mut pairs = note.tuple.into_iter().zip(tuple.words());
            pairs.all(|(noted, seen)| noted == seen)
                && SETTINGS
                    .get(0)
                    .is_some_and(|now| note.epoch == now.epochs.services.into())
        })
}

#[inline(always)]
pub fn add(cx: &mut Context) {
    let (index, tag) = place(&cx.packet.tuple);
    if let Some(note) = value(NON_SERVICE.get_ptr_mut(index)) {
        note.tuple = cx.packet.tuple.words();
        note.epoch = cx.settings.epochs.services.into();
    }
    if let Some(place) = cx.non_service_tags.get_mut(index as usize) {
        *place = tag;
    }
}
