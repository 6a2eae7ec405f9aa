//! Asks the kernel's FIB where a packet would go.

use core::ptr;

use aya_ebpf::{
    bindings::{
        BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS,
        bpf_fib_lookup,
    },
    helpers,
};
use bytemuck::cast;
use proxy_common::{
    flow::{Hop, Standing},
    net::{Address, Protocol, Tuple},
    node::LOOPBACK,
};

use crate::{
    headers::Be16,
    maps::{DEVICES, Find as _},
    skb::Skb,
};

/// The kernel's `bpf_fib_lookup`, without its unions. It holds the answer afterwards.
#[derive(Default)]
#[repr(C)]
pub struct Query {
    family: u8,
    protocol: Protocol,
    source_port: Be16,
    destination_port: Be16,
    /// Going in, a packet's length. Coming out, the MTU if that was too long.
    length: u16,
    /// Going in, the device that the packet came by. Coming out, the one that it leaves by.
    pub device: u32,
    traffic_class: u32,
    source: [u32; 4],
    destination: [u32; 4],
    table: u32,
    source_mac: [u16; 3],
    pub next_hop_mac: [u16; 3],
}

const _: () = assert!(size_of::<Query>() == size_of::<bpf_fib_lookup>());

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    Resolved,
    NeighbourUnknown,
    TooLong,
    NotForwarded,
}

impl Query {
    #[inline(never)]
    fn ask(&mut self, skb: Skb, tuple: &Tuple, from: u32, length: u16) -> Answer {
        const AF_INET: u8 = 2;
        const AF_INET6: u8 = 10;
        let is_v4 = tuple.destination.is_v4();
        let words = |address: Address| match cast::<_, [u32; 4]>(address) {
            [_, _, _, v4] if is_v4 => [v4, 0, 0, 0],
            v6 => v6,
        };
        *self = Self {
            family: if is_v4 { AF_INET } else { AF_INET6 },
            // The host has rules by protocol and port that lead to these programs, not onward.
            protocol: if from == LOOPBACK {
                Protocol::default()
            } else {
                tuple.protocol
            },
            source_port: Be16::new(tuple.source_port),
            destination_port: Be16::new(tuple.destination_port),
            length,
            device: from,
            source: words(tuple.source),
            destination: words(tuple.destination),
            ..Self::default()
        };
        let query = ptr::from_mut(self).cast();
        // SAFETY: `Query` has the size and the layout of the helper's argument, which is 64 bytes.
        let code = unsafe { helpers::bpf_fib_lookup(skb.as_context(), query, 64, 0) };
        match u32::try_from(code) {
            Ok(BPF_FIB_LKUP_RET_SUCCESS) => Answer::Resolved,
            Ok(BPF_FIB_LKUP_RET_NO_NEIGH) => Answer::NeighbourUnknown,
            Ok(BPF_FIB_LKUP_RET_FRAG_NEEDED) => Answer::TooLong,
            _ => Answer::NotForwarded,
        }
    }

    /// Whether the node itself would send `tuple` out of `device`.
    #[inline(always)]
    pub fn leaves_by(&mut self, skb: Skb, tuple: &Tuple, device: u32) -> bool {
        self.ask(skb, tuple, LOOPBACK, 1) != Answer::NotForwarded && self.device == device
    }

    /// Fills `hop` for packets with `tuple` that come in by `from`, if the node forwards those.
    #[inline(never)]
    pub fn find_hop(&mut self, skb: Skb, tuple: &Tuple, from: u32, hop: &mut Hop) -> bool {
        *hop = Hop::default();
        hop.from = from;
        let routed_from = routed_as(from);
        // The FIB tells a route's MTU only when a packet exceeds it.
        hop.mtu = match self.ask(skb, tuple, routed_from, u16::MAX) {
            Answer::NotForwarded => return false,
            _ => self.length,
        };
        let answer = self.ask(skb, tuple, routed_from, 1);
        hop.to = self.device;
        hop.macs = cast([self.next_hop_mac, self.source_mac]);
        if answer == Answer::Resolved {
            hop.standing = Standing::READY_FOR_XDP;
        }
        answer != Answer::NotForwarded
    }
}

/// The device that routing sees in `device`'s place.
#[inline(always)]
pub fn routed_as(device: u32) -> u32 {
    DEVICES
        .find(&device)
        .map_or(device, |found| found.routed_as)
}
