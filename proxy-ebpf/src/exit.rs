//! Carries out a decision: rewrites the packet, and sends it on its way.

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use proxy_common::{
    counter::{Counter, Outcome},
    node::LOOPBACK,
};

use crate::{
    answer,
    context::Context,
    debug,
    frame::Frame as _,
    headers::Ethernet,
    maps::count,
    rewrite,
    skb::{self, Skb, Tag},
};

/// Lets the hook's next program see the packet. `TC_ACT_OK` would end the chain.
pub const NEXT: i32 = TC_ACT_UNSPEC;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    Ingress,
    Egress,
}

/// All but the first and the last give the packet the context's translated tuple.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Untouched,
    /// Goes on the way it was going.
    Onward,
    /// Leaves by the context's hop, with its link addresses.
    Hop,
    /// Leaves by the hop's device, through the neighbour table. That resolves an unknown
    /// neighbour, and tells the kernel that a known one is in use and worth probing.
    Neighbour,
    /// Goes to the host's own sockets, past the check of its source's route.
    Host,
    /// Is dropped or refused, as the counter says.
    Stop(Counter),
}

#[inline(always)]
pub fn take(skb: Skb, cx: &mut Context, exit: Exit, hook: Hook) -> i32 {
    let verdict = match exit {
        Exit::Untouched => return NEXT,
        Exit::Stop(reason) => return stop(skb, cx, reason, hook),
        _ => translate_and_send(skb, cx, exit, hook),
    };
    verdict.unwrap_or_else(|| {
        count(Counter::RewriteFailed);
        TC_ACT_SHOT
    })
}

#[inline(always)]
fn translate_and_send(skb: Skb, cx: &Context, exit: Exit, hook: Hook) -> Option<i32> {
    let is_shortcut = hook == Hook::Ingress && matches!(exit, Exit::Hop | Exit::Neighbour);
    if is_shortcut {
        count(Counter::ShortcutTc);
    }
    if exit == Exit::Onward && cx.translated == cx.packet.tuple {
        return Some(NEXT);
    }
    rewrite::packet(skb, &cx.packet, &cx.translated, is_shortcut)?;
    if exit == Exit::Onward {
        // A device stacked on another hands the packet to a second egress hook.
        if hook == Hook::Egress {
            skb.tag(Tag::Translated);
        }
        return Some(NEXT);
    }

    ensure_ethernet(skb, cx)?;
    skb.tag(Tag::Translated);
    Some(match (exit, hook) {
        (Exit::Host, Hook::Ingress) => into_host(skb),
        (Exit::Host, Hook::Egress) => back_to_host(skb),
        (Exit::Hop, _) => {
            skb.with(0, |header: &mut Ethernet| header.set_macs(cx.hop.macs))?;
            skb::send(cx.hop.to)
        }
        _ => skb::send_to_neighbour(cx.hop.to),
    })
}

#[inline(always)]
fn stop(skb: Skb, cx: &mut Context, reason: Counter, hook: Hook) -> i32 {
    count(reason);
    debug::stopped(cx, reason);
    if reason.outcome() != Outcome::Refused || answer::refuse(skb, cx, reason).is_none() {
        return TC_ACT_SHOT;
    }
    if hook == Hook::Egress {
        return ensure_ethernet(skb, cx).map_or(TC_ACT_SHOT, |()| back_to_host(skb));
    }
    if cx.packet.ip.offset != 0 {
        skb.with(0, |header: &mut Ethernet| {
            (header.source, header.destination) = (header.destination, header.source);
        });
    }
    skb.tag(Tag::Translated);
    skb::send(skb.device())
}

/// Every redirect but a plain one to a device of the same kind needs the header.
#[inline(always)]
fn ensure_ethernet(skb: Skb, cx: &Context) -> Option<()> {
    if cx.packet.ip.offset == 0 {
        skb.push_ethernet()
    } else {
        Some(())
    }
}

/// Turns an outgoing packet around. Being received makes it lose the conntrack entry of its old
/// tuple, so that netfilter sees the new one from its start.
#[inline(always)]
fn back_to_host(skb: Skb) -> i32 {
    skb.tag(Tag::ForHost);
    skb::receive(LOOPBACK)
}

/// Sending through the loopback device gives the packet a local route, as the host's own have.
#[inline(always)]
pub fn into_host(skb: Skb) -> i32 {
    skb.address_to_this_host();
    skb.tag(Tag::Translated);
    skb::send_to_neighbour(LOOPBACK)
}
