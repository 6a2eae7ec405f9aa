//! Gives a datagram's later fragments the ports of its first, so that they follow it.
//!
//! Only flows with a record need that. Conntrack reassembles all others.
//!
//! A fragment that comes before the first is an *orphan*. It names no flow, so it goes on to the
//! kernel, which waits for the rest. If the first then shows an owned flow, the agent holds that
//! fragment until it has written the flow into conntrack.

use aya_ebpf::{bindings::BPF_ANY, btf_maps::Array, macros::btf_map};
use proxy_common::{
    counter::Counter,
    flow::Role,
    net::{Datagram, DatagramKey},
    request::HeldFrame,
    time::Instant,
};

use crate::{
    bpf::{
        global::global,
        maps::{FRAGMENTS, Find as _, REQUESTS, count_many, value},
    },
    context::Context,
    flows,
    packet::{
        parse::{self, Ip, Kind, Part},
        skb::Skb,
    },
};

/// When a datagram's first fragment last came after another.
#[btf_map(name = "reordered_at")]
static REORDERED_AT: Array<Instant, 1> = Array::new();

/// Whether the network has reordered fragments within the last hour. Only conntrack can wait for
/// a datagram's first.
#[inline(always)]
pub fn come_out_of_order(now: Instant) -> bool {
    let last = REORDERED_AT.get(0);
    last.is_some_and(|&last| last != Instant::default() && now.since(last) < 3_600_000)
}

#[inline(always)]
fn key_of(ip: &Ip) -> DatagramKey {
    DatagramKey {
        source: ip.source,
        destination: ip.destination,
        id: ip.datagram_id,
        protocol: ip.protocol,
        padding: [0; 3],
    }
}

/// Reads whatever IP packet lies at `offset` into a context that is prepared.
#[inline(always)]
pub fn read(skb: Skb, cx: &mut Context, offset: u16) -> Option<()> {
    parse::thoroughly(skb, &mut cx.packet, offset)?;
    if cx.packet.ip.part != Part::Whole {
        follow(cx);
    }
    Some(())
}

global!(
    fn follow(cx: &mut Context) {
        let key = key_of(&cx.packet.ip);
        let known = FRAGMENTS.find(&key).copied().unwrap_or_default();
        if cx.packet.kind == Kind::Transport {
            if known.orphans != 0 && must_be_held(cx, known.orphans) {
                let held = Datagram {
                    orphans: Datagram::HELD,
                    ..Datagram::default()
                };
                let _ = FRAGMENTS.insert(key, held, BPF_ANY.into());
                return;
            }
            let datagram = Datagram {
                source_port: cx.packet.tuple.source_port,
                destination_port: cx.packet.tuple.destination_port,
                length: cx.packet.ip.length,
                orphans: 0,
            };
            let _ = FRAGMENTS.insert(key, datagram, BPF_ANY.into());
        } else if cx.packet.ip.part == Part::LaterFragment && known.length != 0 {
            let packet = &mut cx.packet;
            packet.tuple.source_port = known.source_port;
            packet.tuple.destination_port = known.destination_port;
            packet.wire_length = packet.wire_length.max(known.length.into());
            packet.kind = Kind::Transport;
        } else if cx.packet.ip.part == Part::LaterFragment {
            let datagram = Datagram {
                orphans: known.orphans.saturating_add(1),
                ..known
            };
            let _ = FRAGMENTS.insert(key, datagram, BPF_ANY.into());
        }
    }
);

global!(
    /// For a first fragment that comes after so many `orphans`. Counts them if they are lost.
    fn must_be_held(cx: &mut Context, orphans: u16) -> bool {
        if let Some(last) = value(REORDERED_AT.get_ptr_mut(0)) {
            *last = cx.now;
        }
        cx.key = cx.packet.tuple;
        let flow = flows::find(cx).or_else(|| flows::find_answered(cx));
        let Some(flow) = flow.filter(|flow| flow.is_unknown_to_conntrack()) else {
            return false;
        };
        // The agent has given it back, and could not export its flow.
        let was_held = orphans == Datagram::HELD;
        cx.follows_orphans =
            flow.role == Role::OWNED && !was_held && cx.settings.lease.is_held(cx.now);
        if !cx.follows_orphans {
            count_many(
                Counter::FragmentOutOfOrder,
                if was_held { 1 } else { orphans.into() },
            );
        }
        cx.follows_orphans
    }
);

global!(
    /// Copies the packet to the agent, for the flow with the context's key.
    pub fn hand_to_agent(skb: Skb, cx: &Context) -> Option<()> {
        let length = u16::try_from(skb.length()).ok()?;
        let mut slot = REQUESTS.reserve_untyped::<HeldFrame>(0)?;
        // SAFETY: Any bits are a valid `HeldFrame`, and the kernel's memory has some.
        let held = unsafe { slot.assume_init_mut() };
        (held.key, held.device) = (cx.key, skb.device());
        (held.length, held.link_header) = (length, cx.packet.ip.offset);
        if length > HeldFrame::LONGEST || skb.load(0, length, &mut held.bytes).is_none() {
            slot.discard(0);
            return None;
        }
        slot.submit(0);
        Some(())
    }
);
