//! What the programs and the nftables table tell each other in a packet's priority.
//!
//! A hint names a backend by its place in a set, or by a hash of its address. A stale or forged
//! hint leads to another serving backend of the same frontend, or is ignored.

use crate::{balance::hash_of_backend, net::L4Addr};

/// Every hint has [`PREFIX`] under this mask.
pub const MASK: u32 = 0xe000_0000;
pub const PREFIX: u32 = 0xc000_0000;

/// The table puts this on an unanswered flow's packets that the egress program is to relay.
pub const RELAY: u32 = PREFIX | 0x80_0000;

/// The ingress program puts this on a backend's segment that the table is to drop, should it begin
/// a flow.
pub const ANSWER: u32 = PREFIX | 0x40_0000;

/// Names a place in a Service port's cluster set, or in its local set.
pub fn of_slot(is_local: bool, index: u32) -> u32 {
    const LOCAL: u32 = 1 << 20;
    PREFIX | (u32::from(is_local) * LOCAL) | (index % LOCAL)
}

/// Names the backend that another node has picked. It beats affinity.
pub fn of_backend(backend: &L4Addr) -> u32 {
    BACKEND_PREFIX | (hash_of_backend(backend) >> 36) as u32
}

pub const BACKEND_MASK: u32 = 0xf000_0000;
pub const BACKEND_PREFIX: u32 = 0xd000_0000;
