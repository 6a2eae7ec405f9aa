//! What to do with a packet that comes in, before netfilter sees it.
//!
//! A client's packet gets its backend here, and a reply loses its masquerade, so netfilter sees
//! one plain flow from client to backend. A shortcut does the rest of the translation too.

use proxy_common::{
    flow::{Direction, Flow, Mode},
    node::DeviceRole,
    service::ServiceId,
};

use crate::{
    admit,
    context::Context,
    exit::Exit,
    flows,
    frame::Frame as _,
    headers::{Ethernet, same_mac},
    maps::{DEVICES, Find as _},
    parse::Kind,
    relay,
    route::routed_as,
    shortcut,
    skb::Skb,
    watch, wrapper,
};

/// `Err` is a decision too, made early.
#[inline(always)]
pub fn decide(skb: Skb, cx: &mut Context) -> Result<Exit, Exit> {
    let bridge_mac = bridged_past(skb)?;
    if wrapper::may_be_around(&cx.packet) {
        relay::receive(skb, cx)?;
    }
    let has_ports = matches!(cx.packet.kind, Kind::Transport | Kind::Error);
    let (flow, direction) = if has_ports && let Some(flow) = flows::from_client(cx, skb.device()) {
        (flow, Direction::Forward)
    } else if has_ports && let Some(flow) = flows::from_backend(cx) {
        (flow, Direction::Reply)
    } else {
        admit::incoming(skb, cx, bridge_mac.is_some())?;
        let flow = flows::open(cx, skb.device()).map_err(Exit::Stop)?;
        (flow, Direction::Forward)
    };

    let exit = if flow.mode.contains(Mode::INHERITED) {
        Exit::Untouched
    } else if flow.mode.contains(Mode::FROM_HOST) {
        to_host(skb, cx, flow)
    } else if flow.mode.contains(Mode::RELAYED) {
        relay::send(skb, cx, flow)
    } else if let Some(exit) = shortcut::take(skb, cx, flow, direction) {
        exit
    } else {
        to_netfilter(skb, cx, flow, direction, bridge_mac)
    };
    watch::packet(cx, flow);
    flows::track(cx, flow, direction).map_err(Exit::Stop)?;
    Ok(exit)
}

/// The bridge's link address, if the frame is to be bridged on and not routed. Fails for a frame
/// that is not the node's business at all.
#[inline(always)]
fn bridged_past(skb: Skb) -> Result<Option<&'static [u16; 3]>, Exit> {
    if skb.is_for_this_device() {
        return Ok(None);
    }
    let port = DEVICES
        .find(&skb.device())
        .filter(|device| device.role.contains(DeviceRole::BRIDGE_PORT))
        .filter(|_| skb.is_for_another_device())
        .ok_or(Exit::Untouched)?;
    let is_routed = skb.with(0, |header: &mut Ethernet| {
        same_mac(header.destination, port.mac)
    });
    Ok((is_routed != Some(true)).then_some(&port.mac))
}

/// A reply to a flow that was translated whole on its way out.
#[inline(always)]
fn to_host(skb: Skb, cx: &mut Context, flow: &Flow) -> Exit {
    cx.translated = cx.key.reversed();
    // Only what comes from the backend's side is spared the check of its source's route.
    if flow.service != ServiceId::NONE && routed_as(skb.device()) == flow.forward.hop.to {
        Exit::Host
    } else {
        Exit::Onward
    }
}

#[inline(always)]
fn to_netfilter(
    skb: Skb,
    cx: &mut Context,
    flow: &Flow,
    direction: Direction,
    bridge_mac: Option<&[u16; 3]>,
) -> Exit {
    cx.translated = flow.between(&cx.key, direction);
    // A bridge would hand this straight to the client: past conntrack, which saw the request,
    // and past the egress hook, which must undo the translation.
    if let Some(mac) = bridge_mac
        && flow.inner(&cx.key) != cx.key
    {
        skb.with(0, |header: &mut Ethernet| header.destination = *mac);
    }
    // A CNI that sees the mark leaves the flow unaltered, so that it can be shortcut.
    if direction == Direction::Forward
        && (flow.mode.contains(Mode::TO_MASQUERADE) || flow.is_masqueraded(&cx.key))
    {
        skb.set_mark(skb.mark() | cx.settings.masquerade_mark);
    }
    Exit::Onward
}
