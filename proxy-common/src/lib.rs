//! What the programs and the agent share: every map's key and value, and the logic that both run.
//!
//! Numbers in maps are in host order, so that `bpftool` prints port 80 as 80. This crate is
//! internal: the promise to operators is [`LAYOUT_VERSION`], not these Rust items.

#![expect(clippy::inline_always, reason = "a call on most packets' way is dear")]
#![cfg_attr(not(test), no_std)]
#![warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]

/// Pins a layout's size, so that no change of it goes unnoticed.
macro_rules! assert_size {
    ($($layout:ty = $bytes:literal),+ $(,)?) => {
        $(const _: () = assert!(size_of::<$layout>() == $bytes);)+
    };
}

/// A byte of flags that maps can hold.
macro_rules! flags {
    ($(#[$meta:meta])* $name:ident { $($flags:tt)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        bitflags::bitflags! { impl $name: u8 { $($flags)+ } }
    };
}

pub mod balance;
pub mod checksum;
pub mod counter;
pub mod fast;
pub mod filter;
pub mod flow;
pub mod hint;
pub mod hop;
pub mod net;
pub mod node;
pub mod observe;
pub mod request;
pub mod segment;
pub mod service;
pub mod time;
pub mod verdict;
pub mod young;

/// Changes whenever a pinned map's key or value changes its size or meaning.
pub const LAYOUT_VERSION: u32 = 3;

/// Property tests run from a fixed seed, so that a failure can be repeated.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
