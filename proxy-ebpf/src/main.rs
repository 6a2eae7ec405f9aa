//! Sluice's programs. Each entry point parses a packet into the [`Context`], decides, and leaves.
//!
//! Three limits of BPF shape this crate. A function that is not inlined returns one scalar at
//! most. All frames share 512 bytes of stack, and Linux 6.1 rounds each up to 32. And the
//! verifier walks a function once for each place that calls it, so all but the hot path is in
//! [global](bpf::global) functions.
//!
//! A folder imports only from the rows below its own.
//!
//! ```text
//! paths
//! actions   flows
//! lb   fib   observe
//! context
//! packet
//! bpf
//! ```

#![no_std]
#![no_main]
#![expect(
    clippy::needless_borrows_for_generic_args,
    reason = "a key or a value that is moved is copied to the stack"
)]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the only atomic operations that BPF has")]
#![warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]
#![expect(clippy::inline_always, reason = "BPF cannot return a pair from a call")]

mod actions;
mod bpf;
mod context;
mod fib;
mod flows;
mod lb;
mod observe;
mod packet;
mod paths;

use aya_ebpf::{
    bindings::{TC_ACT_OK, TC_ACT_SHOT, xdp_action::XDP_PASS},
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use proxy_common::counter::Counter;

use crate::{
    actions::exit::{self, NEXT},
    bpf::maps::{IN_USE, count},
    context::Context,
    flows::{fragments, non_service},
    packet::{
        frame::Frame as _,
        headers::{Ethernet, Header as _},
        parse,
        skb::Skb,
        tag::Tag,
    },
    paths::{egress, explain, ingress, promote, xdp},
};

#[classifier]
fn sluice_in(tc: TcContext) -> i32 {
    on_ingress(Skb::from(tc), Ethernet::LENGTH)
}

#[classifier]
fn sluice_out(tc: TcContext) -> i32 {
    on_egress(Skb::from(tc), Ethernet::LENGTH)
}

/// For devices with no link header, such as WireGuard, tun and IPIP.
#[classifier]
fn sluice_in_l3(tc: TcContext) -> i32 {
    on_ingress(Skb::from(tc), 0)
}

#[classifier]
fn sluice_out_l3(tc: TcContext) -> i32 {
    on_egress(Skb::from(tc), 0)
}

/// Never attached: `sluice explain` runs it on a frame that holds its question.
#[classifier]
fn sluice_explain(tc: TcContext) -> i32 {
    explain::run(Skb::from(tc)).map_or(TC_ACT_SHOT, |()| TC_ACT_OK)
}

/// Never attached: the agent runs it on a frame that holds its decision on a flow.
#[classifier]
fn sluice_promote(tc: TcContext) -> i32 {
    promote::run(Skb::from(tc)).map_or(TC_ACT_SHOT, |()| TC_ACT_OK)
}

/// Never attached: the agent runs it to have a device receive a frame that it has held.
#[classifier]
fn sluice_resend(tc: TcContext) -> i32 {
    Skb::from(tc).receive_copy(Tag::NONE);
    TC_ACT_OK
}

#[xdp(frags)]
fn sluice_xdp(xdp: XdpContext) -> u32 {
    let Some(cx) = Context::take() else {
        return XDP_PASS;
    };
    let verdict = xdp::replay(xdp.into(), cx);
    cx.release();
    verdict
}

#[inline(always)]
fn on_ingress(skb: Skb, link_header: u16) -> i32 {
    let tag = take_tag(skb, Tag::NONE);
    if tag.is_ticket_of_probe() {
        return TC_ACT_SHOT;
    }
    // A copy that one of the programs has made must not get lost in the stack.
    let is_copy = tag == Tag::PROBE || tag == Tag::STATE_UPDATE;
    let Some(cx) = Context::take() else {
        return if is_copy {
            TC_ACT_SHOT
        } else {
            without_context()
        };
    };
    let mut verdict = if is_copy { TC_ACT_SHOT } else { NEXT };
    if !skb.is_for_a_vlan() && read(skb, cx, link_header, !is_copy).is_some() {
        cx.received_by = [0; 3];
        if link_header != 0 {
            skb.with(0, |link: &mut Ethernet| cx.received_by = link.destination);
        }
        let (Ok(exit) | Err(exit)) = ingress::decide(skb, cx, tag);
        verdict = exit::from_ingress(skb, cx, exit);
    }
    cx.release();
    verdict
}

#[inline(always)]
fn on_egress(skb: Skb, link_header: u16) -> i32 {
    if !egress::is_of_interest(skb) {
        return NEXT;
    }
    // A device that is stacked on another hands the packet to a second egress hook.
    let tag = take_tag(skb, Tag::DONE);
    let mut verdict = NEXT;
    if let Some(cx) = Context::take() {
        if read(skb, cx, link_header, false).is_some() {
            let exit = egress::decide(skb, cx, tag);
            verdict = exit::from_either_hook(skb, cx, exit);
        }
        cx.release();
    } else {
        verdict = without_context();
    }
    if tag.is_ticket_of_probe() {
        TC_ACT_SHOT
    } else {
        verdict
    }
}

/// Puts `next` in the place of the packet's tag, unless another filter is using that field.
#[inline(always)]
fn take_tag(skb: Skb, next: Tag) -> Tag {
    let tag = skb.tag();
    if tag.is_ours() || tag == Tag::NONE {
        skb.set_tag(next);
        tag
    } else {
        Tag::NONE
    }
}

/// The kernel path is right for any packet, unless it may be of a flow that conntrack does not know.
#[inline(always)]
fn without_context() -> i32 {
    if IN_USE.get(0).is_some_and(|in_use| in_use.is_empty()) {
        return NEXT;
    }
    count(Counter::LostRace);
    TC_ACT_SHOT
}

/// Fills the context. Fails for what is not IP, and if it `skips_non_service`, for a packet that is
/// known to be no Service's.
#[inline(always)]
fn read(skb: Skb, cx: &mut Context, offset: u16, skips_non_service: bool) -> Option<()> {
    if let Some(tuple) = parse::usual_tuple(skb, skb.ethertype(), offset) {
        cx.packet.set_tuple(tuple);
        if skips_non_service && non_service::has(cx) {
            return None;
        }
        if parse::usual(skb, skb.ethertype(), offset, &mut cx.packet).is_some() {
            parse::note_segments(skb, &mut cx.packet);
            return cx.prepare();
        }
    } else if !Ethernet::carries_ip(skb.ethertype()) {
        return None;
    }
    cx.prepare()?;
    fragments::read(skb, cx, offset)
}

/// The kernel offers its FIB only to programs under a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects this loop, so a program that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
