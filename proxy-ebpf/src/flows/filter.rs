//! The programs' side of the two [filters of tuples](proxy_common::filter).

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{fast::FastEntry, filter::Place, net::Tuple};

use crate::{
    bpf::{
        global::global,
        maps::{CT_FILTER, FAST, FAST_FILTER, Find as _, Shared, set_bits, value},
    },
    context::Context,
};

#[inline(always)]
fn insert<const WORDS: usize>(filter: &Shared<u64, WORDS>, tuple: &Tuple) {
    let place = Place::of(tuple);
    // A needless write would take the line from the other CPUs.
    if let Some(word) = value(filter.get_ptr_mut(place.index(WORDS)))
        && place.marks() & !*word != 0
    {
        set_bits(word, place.marks());
    }
}

#[inline(always)]
fn may_have<const WORDS: usize>(filter: &Shared<u64, WORDS>, tuple: &Tuple) -> bool {
    let place = Place::of(tuple);
    let word = filter.get(place.index(WORDS));
    word.is_none_or(|&word| place.is_in(word))
}

/// For a packet that could open a flow on the kernel path.
#[inline(always)]
pub fn note(cx: &Context) {
    if cx.settings.fast_path.opens_flows() && cx.packet.can_open() {
        insert(&CT_FILTER, &cx.packet.tuple);
    }
}

global!(
    /// Whether a flow on the kernel path may have this tuple, in either direction.
    pub fn may_be_taken(tuple: &Tuple) -> bool {
        may_have(&CT_FILTER, tuple)
    }
);

/// The fast path's entry for the packets with this tuple.
#[inline(always)]
pub fn find_entry(tuple: &Tuple) -> Option<&'static mut FastEntry> {
    may_have(&FAST_FILTER, tuple).then(|| FAST.find_mut(tuple))?
}

/// Does nothing if there is one, or no room.
#[inline(always)]
pub fn add_entry(tuple: &Tuple, entry: &FastEntry) {
    insert(&FAST_FILTER, tuple);
    let _ = FAST.insert(tuple, entry, BPF_NOEXIST.into());
}
