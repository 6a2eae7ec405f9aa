//! What the programs ask of the agent, since only the agent can reach conntrack.

use bytemuck::{Pod, Zeroable};

use crate::net::Tuple;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ask(u64);

impl Ask {
    /// Let the flow with this entry of `fast` skip netfilter, if conntrack has nothing against it.
    pub const PROMOTE: Self = Self(1);
    /// Write this flow of the programs' own into conntrack.
    pub const EXPORT: Self = Self(2);
    /// Delete the entry that a relayed flow's first packet has left in conntrack.
    pub const FORGET: Self = Self(3);
}

/// A record of the `requests` ring. One that is lost costs only speed.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub tuple: Tuple,
    pub ask: Ask,
}

/// A longer record of that ring: export this flow, and then have the device receive this frame again.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct HeldFrame {
    pub key: Tuple,
    pub device: u32,
    pub length: u16,
    /// 0 on a device that has none.
    pub link_header: u16,
    pub bytes: [u8; HeldFrame::LONGEST as usize],
}

impl HeldFrame {
    /// The agent can hand the kernel less than a page.
    pub const LONGEST: u16 = 2048;
}

assert_size!(Request = 48, HeldFrame = 2096);
