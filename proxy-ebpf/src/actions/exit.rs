//! Carries out a decision: rewrites the packet, and sends it on its way.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use proxy_common::{counter::Counter, hop::Passage};

use crate::{
    actions::{rewrite, too_big},
    bpf::global::{global, scalar},
    context::Context,
    fib::routed_as,
    observe,
    packet::{
        encap,
        frame::Frame as _,
        headers::Ethernet,
        skb::{self, Skb},
        tag::Tag,
    },
};

/// Lets the hook's next program see the packet. `TC_ACT_OK` would end the chain.
pub const NEXT: i32 = TC_ACT_UNSPEC;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// Goes on the way that it was going.
    Onward,
    /// Gets the context's translated tuple, and leaves by the context's hop.
    Hop,
    /// The same, through the neighbour table. That resolves an unknown neighbour, and tells the
    /// kernel that a known one is in use and worth probing.
    Neighbour,
    /// Gets the translated tuple as its outer one, and the context's DSR header.
    EncapsulatedByHop,
    EncapsulatedToNeighbour,
    /// Was meant for these programs, and has been read.
    Spent,
    /// Is dropped or refused, as the counter says.
    Stop(Counter),
}

scalar!(
    Exit,
    |exit| match exit {
        Self::Onward => 0,
        Self::Hop => 1,
        Self::Neighbour => 2,
        Self::EncapsulatedByHop => 3,
        Self::EncapsulatedToNeighbour => 4,
        Self::Spent => 5,
        Self::Stop(reason) => 6 + reason as u32,
    },
    |wire| match wire {
        0 => Self::Onward,
        1 => Self::Hop,
        2 => Self::Neighbour,
        3 => Self::EncapsulatedByHop,
        4 => Self::EncapsulatedToNeighbour,
        5 => Self::Spent,
        _ => Self::Stop(Counter::from_index(wire - 6).unwrap_or(Counter::LostRace)),
    }
);

/// Only the ingress program translates and routes a packet.
#[inline(always)]
pub fn from_ingress(skb: Skb, cx: &mut Context, exit: Exit) -> i32 {
    if !matches!(exit, Exit::Hop | Exit::Neighbour) {
        return from_either_hook(skb, cx, exit);
    }
    forward(skb, cx, exit == Exit::Hop).unwrap_or_else(|| stop(skb, cx, Counter::RewriteFailed))
}

#[inline(always)]
fn forward(skb: Skb, cx: &Context, is_resolved: bool) -> Option<i32> {
    rewrite::packet(skb, cx, !cx.hop.passage.contains(Passage::BRIDGED))?;
    observe::served(cx, Counter::ShortcutTc);
    // The peer takes the packet as this device did, and does not read its link header anew.
    if is_resolved && cx.hop.passage.contains(Passage::TO_PEER) && cx.packet.ip.offset != 0 {
        skb.with(0, |header: &mut Ethernet| header.set_macs(cx.hop.macs))?;
        // The veth would have done both.
        skb.set_mark(0);
        if !skb.is_for_this_device() {
            skb.address_to_this_host();
        }
        return Some(skb::hand_to_peer(cx.hop.to));
    }
    skb.set_mark(cx.hop.mark);
    skb.set_priority(cx.hop.priority);
    send(skb, cx, is_resolved)
}

#[inline(always)]
pub fn from_either_hook(skb: Skb, cx: &mut Context, exit: Exit) -> i32 {
    match exit {
        Exit::Onward | Exit::Hop | Exit::Neighbour => NEXT,
        // TCX has no verdict for a packet that was consumed.
        Exit::Spent => TC_ACT_SHOT,
        Exit::Stop(reason) => stop(skb, cx, reason),
        Exit::EncapsulatedByHop | Exit::EncapsulatedToNeighbour => {
            match encapsulate(skb, cx, exit == Exit::EncapsulatedByHop) {
                TC_ACT_SHOT => stop(skb, cx, Counter::RewriteFailed),
                verdict if cx.dsr.is_update != 0 => verdict,
                verdict => {
                    observe::served(cx, Counter::Relayed);
                    verdict
                }
            }
        }
    }
}

global!(
    fn encapsulate(skb: Skb, cx: &Context, is_resolved: bool) -> i32 {
        let ip = &cx.packet.ip;
        let verdict = skb
            .make_room_for_tunnel(encap::length(ip), ip.is_v4)
            // A state update that is copied from what a veth brought still counts as encapsulated, and
            // the kernel will not do that twice. It is never segmented, so plain room will do.
            .or_else(|| (cx.dsr.is_update != 0).then(|| skb.insert_room(encap::length(ip)))?)
            .and_then(|()| encap::write(skb, ip, &cx.translated, || cx.dsr))
            .and_then(|()| send(skb, cx, is_resolved));
        verdict.unwrap_or(TC_ACT_SHOT)
    }
);

#[inline(always)]
fn send(skb: Skb, cx: &Context, is_resolved: bool) -> Option<i32> {
    ensure_ethernet(skb, cx)?;
    skb.set_tag(Tag::DONE);
    let [.., a, b, c] = cx.hop.macs;
    // An IPIP device finds the far end in the packet's route, which only a neighbour lookup gives it.
    if is_resolved && a | b | c != 0 {
        skb.with(0, |header: &mut Ethernet| header.set_macs(cx.hop.macs))?;
        Some(skb::send(cx.hop.to))
    } else {
        Some(skb::send_to_neighbour(cx.hop.to))
    }
}

global!(
    /// A packet that is too big for the context's hop is answered by the device that it came from.
    fn stop(skb: Skb, cx: &mut Context, reason: Counter) -> i32 {
        observe::stopped(cx, reason);
        if reason != Counter::TooBig || too_big::answer(skb, cx).is_none() {
            return TC_ACT_SHOT;
        }
        skb.set_tag(Tag::DONE);
        ensure_ethernet(skb, cx).map_or(TC_ACT_SHOT, |()| {
            skb::send_to_neighbour(routed_as(cx.hop.from))
        })
    }
);

/// Every redirect but a plain one to a device of the same kind needs the header.
#[inline(always)]
fn ensure_ethernet(skb: Skb, cx: &Context) -> Option<()> {
    if cx.packet.ip.offset == 0 {
        skb.push_ethernet()
    } else {
        Some(())
    }
}
