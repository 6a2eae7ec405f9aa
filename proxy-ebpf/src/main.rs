//! Sluice's programs. Each entry point parses a packet into the [`Context`], decides, and leaves.
//!
//! Three limits of BPF shape this crate. A function that is not inlined returns one scalar at
//! most. All frames share 512 bytes of stack. And the verifier walks a function once for each
//! place that calls it, so the large ones are called from few places.

#![no_std]
#![no_main]
#![warn(clippy::indexing_slicing, clippy::unwrap_used, clippy::expect_used)]
#![expect(clippy::inline_always, reason = "BPF cannot return a pair from a call")]

mod answer;
mod balance;
mod claims;
mod context;
mod debug;
mod egress;
mod exit;
mod flows;
mod fragments;
mod frame;
mod headers;
mod ingress;
mod maps;
mod parse;
mod repeat;
mod rewrite;
mod route;
mod skb;
mod xdp;

use aya_ebpf::{
    bindings::xdp_action::XDP_PASS,
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};

use crate::{
    context::Context,
    exit::{Hook, NEXT},
    headers::{Ethernet, Header as _},
    skb::{Skb, Tag},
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

/// The loopback device's ingress: the second half of [`exit::Exit::Host`].
#[classifier]
fn sluice_lo(tc: TcContext) -> i32 {
    let skb = Skb::from(tc);
    if skb.take_tag(Tag::ForHost) {
        exit::into_host(skb)
    } else {
        NEXT
    }
}

#[xdp(frags)]
fn sluice_xdp(xdp: XdpContext) -> u32 {
    Context::with(|cx| xdp::shortcut(xdp.into(), cx)).unwrap_or(XDP_PASS)
}

#[inline(always)]
fn on_ingress(skb: Skb, link_header: u16) -> i32 {
    Context::with(|cx| {
        parse::skb(skb, link_header, &mut cx.packet)?;
        let (Ok(exit) | Err(exit)) = ingress::decide(skb, cx);
        Some(exit::take(skb, cx, exit, Hook::Ingress))
    })
    .unwrap_or(NEXT)
}

#[inline(always)]
fn on_egress(skb: Skb, link_header: u16) -> i32 {
    if skb.take_tag(Tag::Translated) {
        return NEXT;
    }
    Context::with(|cx| {
        parse::skb(skb, link_header, &mut cx.packet)?;
        let (Ok(exit) | Err(exit)) = egress::decide(skb, cx);
        Some(exit::take(skb, cx, exit, Hook::Egress))
    })
    .unwrap_or(NEXT)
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
