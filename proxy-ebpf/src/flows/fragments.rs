//! Gives a datagram's later fragments the ports of its first, so that they follow it.
//!
//! Only flows with a record need that. Conntrack reassembles all others.

use aya_ebpf::{bindings::BPF_ANY, btf_maps::Array, macros::btf_map};
use proxy_common::{
    counter::Counter,
    net::{Datagram, DatagramKey},
    time::Instant,
};

use crate::{
    bpf::{
        global::global,
        maps::{FRAGMENTS, Find as _, count_many, value},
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
            if known.orphans != 0
                && let Some(last) = value(REORDERED_AT.get_ptr_mut(0))
            {
                *last = cx.now;
            }
            if known.orphans != 0 && skips_conntrack(cx) {
                count_many(Counter::FragmentOutOfOrder, known.orphans.into());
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
            // It goes on untranslated. Only the first can tell whether that was a loss.
            let datagram = Datagram {
                orphans: known.orphans.saturating_add(1),
                ..known
            };
            let _ = FRAGMENTS.insert(key, datagram, BPF_ANY.into());
        }
    }
);

global!(
    fn skips_conntrack(cx: &mut Context) -> bool {
        cx.key = cx.packet.tuple;
        let flow = flows::find(cx).or_else(|| flows::find_answered(cx));
        flow.is_some_and(|flow| flow.is_unknown_to_conntrack())
    }
);
