//! The shortcut in XDP, for traffic that leaves by the device that it came in by.
//!
//! It only replays what TC has worked out for a flow. Whatever needs a decision goes on to TC,
//! unchanged: a flow's first packet, its last ones, and one whenever it is due for a check.

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_TX},
        xdp_md,
    },
    helpers::bpf_xdp_get_buff_len,
    programs::XdpContext,
};
use proxy_common::{
    checksum::Sum,
    counter::Counter,
    flow::{Control, Direction, Mode},
    net::Protocol,
    node::FastPath,
};

use crate::{
    claims,
    context::Context,
    frame::{Change, Frame, field},
    headers::{Ethernet, Header as _, same_mac},
    maps::{FLOWS, count},
    parse::{self, Kind},
    rewrite,
};

/// Gives `None` to pass the frame on.
#[inline(always)]
pub fn shortcut(frame: Xdp, cx: &mut Context) -> Option<u32> {
    let (ethertype, mac) =
        frame.with(0, |link: &mut Ethernet| (link.ethertype, link.destination))?;
    let packet = &mut cx.packet;
    if cx.settings.fast_path != FastPath::ALL
        || !Ethernet::carries_ip(ethertype)
        || parse::headers(frame, ethertype, Ethernet::LENGTH, packet).is_none()
        || packet.kind != Kind::Transport
        || packet.ip.protocol == Protocol::SCTP
        || !packet.is_plain()
        || packet
            .segment
            .control
            .intersects(Control::SYN | Control::FIN | Control::RST)
    {
        return None;
    }

    let (flow, direction) = if let Some(flow) = FLOWS.find_hot(&packet.tuple) {
        cx.key = packet.tuple;
        (flow, Direction::Forward)
    } else {
        (claims::owner(&packet.tuple, &mut cx.key)?, Direction::Reply)
    };
    let device = frame.device();
    let is_shortcut = flow.mode.contains(Mode::SHORTCUT);
    let leg = flow.leg(direction);
    let [.., a, b, c] = leg.hop.macs;
    if !is_shortcut
        || !leg.is_fresh(cx.now, &cx.settings)
        || !leg.hop.is_ready_from(device)
        || leg.hop.to != device
        || !same_mac(mac, [a, b, c])
        || !packet.fits(&leg.hop)
    {
        return None;
    }
    flow.observe(direction, &packet.segment, cx.now);
    if flow.is_misfiled(packet.tuple.protocol) {
        return None;
    }

    cx.translated = flow.translated(&cx.key, direction);
    let macs = flow.leg(direction).hop.macs;
    let rewritten = rewrite::tcp_or_udp(frame, &packet.ip, &cx.translated, true)
        .and_then(|()| frame.with(0, |link: &mut Ethernet| link.set_macs(macs)));
    Some(if rewritten.is_some() {
        count(Counter::ShortcutXdp);
        XDP_TX
    } else {
        count(Counter::RewriteFailed);
        XDP_DROP
    })
}

#[derive(Clone, Copy)]
pub struct Xdp(*mut xdp_md);

impl From<XdpContext> for Xdp {
    fn from(xdp: XdpContext) -> Self {
        Self(xdp.ctx)
    }
}

impl Xdp {
    fn device(self) -> u32 {
        field!(self.ingress_ifindex)
    }
}

impl Frame for Xdp {
    #[inline(always)]
    fn bounds(self) -> (usize, usize) {
        (field!(self.data) as usize, field!(self.data_end) as usize)
    }

    #[inline(always)]
    fn is_as_long_as(self, length: u16) -> bool {
        let (start, end) = self.bounds();
        // SAFETY: The pointer is the program's context.
        end - start >= length.into() || unsafe { bpf_xdp_get_buff_len(self.0) } >= length.into()
    }

    #[inline(always)]
    fn mend_checksum(self, offset: u16, change: Change, is_udp: bool) -> Option<()> {
        let change = change.addresses + change.message;
        self.with(offset, |checksum| {
            let _ = if is_udp {
                change.apply_to_udp(checksum)
            } else {
                change.apply(checksum)
            };
        })
    }

    /// A frame has no sum but those within it.
    #[inline(always)]
    fn note_change(self, _: Sum) {}
}
