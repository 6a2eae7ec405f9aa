//! What to do with a packet that comes in, before netfilter sees it.
//!
//! A client's packet gets its backend here, and a reply loses its masquerade, so netfilter sees
//! one plain flow from client to backend. A shortcut does the rest of the translation too.

use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Mode},
    node::{AddressRole, DeviceRole, FastPath},
    service::{ServiceId, Treatment},
};

use crate::{
    balance, claims,
    context::Context,
    exit::Exit,
    flows,
    frame::Frame as _,
    headers::{Ethernet, same_mac},
    maps::{DEVICES, Find as _, TARGETS, is_in_range, role_of},
    parse::{Kind, Part},
    route::routed_as,
    skb::Skb,
};

/// `Err` is a decision too, made early.
#[inline(always)]
pub fn decide(skb: Skb, cx: &mut Context) -> Result<Exit, Exit> {
    let bridge_mac = bridged_past(skb)?;
    let (flow, direction) = match cx.packet.kind {
        Kind::Portless => return Err(unmatched(skb, cx, bridge_mac.is_some())),
        Kind::Redirect => return Err(Exit::Untouched),
        Kind::Transport | Kind::Error => {
            if let Some(flow) = flows::from_client(cx, skb.device()) {
                (flow, Direction::Forward)
            } else if let Some(flow) = flows::from_backend(cx) {
                (flow, Direction::Reply)
            } else {
                (open(skb, cx, bridge_mac.is_some())?, Direction::Forward)
            }
        }
    };

    let exit = if flow.mode.contains(Mode::INHERITED) {
        Exit::Untouched
    } else if flow.mode.contains(Mode::FROM_HOST) {
        // It was translated whole on its way out.
        cx.translated = cx.key.reversed();
        // Only what comes from the backend's side is spared the check of its source's route.
        if flow.service != ServiceId::NONE && routed_as(skb.device()) == flow.forward.hop.to {
            Exit::Host
        } else {
            Exit::Onward
        }
    } else if let Some(exit) = shortcut(skb, cx, flow, direction) {
        exit
    } else {
        cx.translated = match direction {
            Direction::Forward => flow.inner(&cx.key),
            Direction::Reply => flow.inner(&cx.key).reversed(),
        };
        // A bridge would hand this straight to the client: past conntrack, which saw the request,
        // and past the egress hook, which must undo the translation.
        if let Some(mac) = bridge_mac
            && flow.inner(&cx.key) != cx.key
        {
            skb.with(0, |header: &mut Ethernet| header.destination = *mac);
        }
        Exit::Onward
    };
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

#[inline(always)]
fn open(skb: Skb, cx: &mut Context, is_bridged: bool) -> Result<&'static mut Flow, Exit> {
    if cx.packet.kind != Kind::Transport {
        return Err(Exit::Untouched);
    }
    let destination = cx.packet.tuple.to();
    let frontend = if is_bridged {
        None
    } else {
        balance::frontend(&destination, false)
    };
    let (service, treatment) = match frontend {
        Some(frontend) if cx.packet.can_open() => {
            let treatment = if is_from_pod(skb, cx) {
                frontend.pods
            } else {
                frontend.outside
            };
            (frontend.service, treatment)
        }
        Some(_) => return Err(stray(skb, cx)),
        None if TARGETS.find(&destination).is_some() && !is_seen_again(skb, cx) => {
            (ServiceId::NONE, Treatment::empty())
        }
        None => return Err(unmatched(skb, cx, is_bridged)),
    };
    flows::open(cx, service, treatment, skb.device()).map_err(Exit::Stop)?;
    flows::opened(cx, skb.device()).map_err(Exit::Stop)
}

#[inline(always)]
fn is_from_pod(skb: Skb, cx: &Context) -> bool {
    let device = DEVICES.find(&skb.device());
    device.is_some_and(|device| device.role.contains(DeviceRole::FACES_PODS))
        || is_in_range(ServiceId::NONE, &cx.packet.tuple.source)
}

/// Whether this is a packet that was translated on another device, stacked below this one.
#[inline(never)]
fn is_seen_again(skb: Skb, cx: &mut Context) -> bool {
    claims::owner(&cx.packet.tuple.reversed(), &mut cx.key).is_some_and(|flow| {
        flow.service != ServiceId::NONE && flow.client_device != routed_as(skb.device())
    })
}

/// A packet for a frontend, from the middle of a connection that is not known.
#[inline(always)]
fn stray(skb: Skb, cx: &mut Context) -> Exit {
    let role = role_of(&cx.packet.tuple.destination);
    // On any other address it may belong to the node, or to whoever else has that address.
    if role.contains(AddressRole::CLUSTER_IP) || would_loop(skb, cx, role) {
        Exit::Stop(flows::why_unknown(cx))
    } else {
        Exit::Untouched
    }
}

/// A packet for no frontend.
#[inline(always)]
fn unmatched(skb: Skb, cx: &mut Context, is_bridged: bool) -> Exit {
    let role = role_of(&cx.packet.tuple.destination);
    let is_orphan = cx.packet.kind == Kind::Portless && cx.packet.ip.part == Part::LaterFragment;
    if is_bridged || role.is_empty() {
        Exit::Untouched
    } else if cx.packet.kind == Kind::Transport && role.contains(AddressRole::CLUSTER_IP) {
        Exit::Stop(Counter::UnknownPort)
    } else if is_orphan && (role.contains(AddressRole::CLUSTER_IP) || would_loop(skb, cx, role)) {
        Exit::Stop(Counter::FragmentOutOfOrder)
    } else if would_loop(skb, cx, role) {
        Exit::Stop(Counter::RoutingLoop)
    } else {
        Exit::Untouched
    }
}

/// Whether a packet for a LoadBalancer IP would be routed back to the neighbour that sent it.
#[inline(never)]
fn would_loop(skb: Skb, cx: &mut Context, role: AddressRole) -> bool {
    role.contains(AddressRole::LOAD_BALANCER)
        && cx
            .query
            .leaves_by(skb, &cx.packet.tuple, routed_as(skb.device()))
        && (cx.packet.ip.offset == 0
            || skb.with(0, |header: &mut Ethernet| {
                same_mac(header.source, cx.query.next_hop_mac)
            }) == Some(true))
}

/// Gives `None` for a packet that must take the stack. That answers an expired or oversized one
/// before any firewall rule could drop it as part of no known connection.
#[inline(always)]
fn shortcut(skb: Skb, cx: &mut Context, flow: &mut Flow, direction: Direction) -> Option<Exit> {
    if !flow.mode.contains(Mode::SHORTCUT) || cx.settings.fast_path != FastPath::ALL {
        return None;
    }
    let mut exit = Exit::Hop;
    cx.hop = flow.leg(direction).hop;
    if !cx.hop.is_ready_from(skb.device()) {
        if !find_shortcut(skb, cx, flow, direction) {
            // Before its first packet has passed, the whole flow can still take the stack.
            if flow.forward.sent.is_empty() {
                flow.mode.remove(Mode::SHORTCUT);
            }
            return None;
        }
        if flow.mode.contains(Mode::TO_MASQUERADE)
            && let Err(reason) = claims::masquerade(cx, flow, cx.hop.to)
        {
            return Some(Exit::Stop(reason));
        }
        // An error may come from anywhere on the path, and tells nothing of the flow's own route.
        if cx.packet.kind == Kind::Transport {
            flow.leg(direction).hop = cx.hop;
        }
        exit = Exit::Neighbour;
    }
    cx.translated = flow.translated(&cx.key, direction);
    cx.packet.fits(&cx.hop).then_some(exit)
}

/// Sets the context's hop, if the packet came by the route back to its source and has one on.
#[inline(never)]
fn find_shortcut(skb: Skb, cx: &mut Context, flow: &Flow, direction: Direction) -> bool {
    cx.translated = cx.packet.tuple.reversed();
    cx.translated.destination = cx.packet.ip.source;
    if !cx
        .query
        .leaves_by(skb, &cx.translated, routed_as(skb.device()))
    {
        return false;
    }
    cx.translated = match direction {
        Direction::Forward => flow.inner(&cx.key),
        Direction::Reply => cx.key.reversed(),
    };
    cx.query
        .find_hop(skb, &cx.translated, skb.device(), &mut cx.hop)
}
