//! What to do with a packet that goes out, after netfilter has seen it.
//!
//! A reply gets its frontend's address back here, and a client's packet its masquerade. The host's
//! own packets pass no ingress hook, so their whole translation happens here too.

use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Hop, Mode, Standing},
    net::Protocol,
    node::{AddressRole, LOOPBACK},
    service::{ServiceId, Treatment},
};

use crate::{
    balance, claims,
    context::Context,
    exit::Exit,
    flows,
    maps::{FLOWS, Find as _, TARGETS, role_of},
    parse::Kind,
    skb::Skb,
};

const LEAST_IPV6_MTU: u16 = 1280;

/// `Err` is a decision too, made early.
#[inline(always)]
pub fn decide(skb: Skb, cx: &mut Context) -> Result<Exit, Exit> {
    if cx.packet.kind == Kind::Portless {
        return Err(Exit::Untouched);
    }
    let (flow, direction, exit) = if let Some(flow) = flows::from_backend(cx) {
        let exit = to_client(skb, cx, flow)?;
        (flow, Direction::Reply, exit)
    } else if cx.packet.kind == Kind::Redirect {
        return Err(Exit::Untouched);
    } else if let Some(flow) = translated_at_ingress(cx) {
        return to_backend(skb, cx, flow);
    } else {
        let flow = of_host(skb, cx)?;
        let exit = from_host(skb, cx, flow)?;
        (flow, Direction::Forward, exit)
    };
    // Replies are tracked here too: the ingress hook sees neither the host's, nor, under their
    // own tuple, those that the CNI masqueraded.
    flows::track(cx, flow, direction).map_err(Exit::Stop)?;
    Ok(exit)
}

#[inline(always)]
fn to_client(skb: Skb, cx: &mut Context, flow: &Flow) -> Result<Exit, Exit> {
    if flow.mode.contains(Mode::INHERITED) {
        return Ok(Exit::Untouched);
    }
    if cx.packet.kind == Kind::Redirect {
        let names_backend = flow.service != ServiceId::NONE;
        return Err(if names_backend {
            Exit::Stop(Counter::IcmpRedirect)
        } else {
            Exit::Untouched
        });
    }
    cx.translated = cx.key.reversed();
    if cx.translated == cx.packet.tuple {
        return Ok(Exit::Onward);
    }
    if flow.mode.contains(Mode::FROM_HOST) {
        return Ok(Exit::Host);
    }
    // The stack routed this by the backend's address. Where routing goes by source, the
    // frontend's address belongs on the device that the client came in by.
    if skb.device() != flow.client_device
        && cx.query.leaves_by(skb, &cx.translated, flow.client_device)
    {
        cx.hop.to = flow.client_device;
        return Ok(Exit::Neighbour);
    }
    Ok(Exit::Onward)
}

/// The flow whose inner tuple this packet has, on its way from a client to the backend.
#[inline(always)]
fn translated_at_ingress(cx: &mut Context) -> Option<&'static mut Flow> {
    let flow = claims::owner(&cx.packet.tuple.reversed(), &mut cx.key)?;
    let is_inner = cx.packet.tuple.source == cx.key.source;
    let is_translated = is_inner && !flow.mode.contains(Mode::FROM_HOST);
    (is_translated || flow.mode.contains(Mode::INHERITED)).then_some(flow)
}

#[inline(always)]
fn to_backend(skb: Skb, cx: &mut Context, flow: &mut Flow) -> Result<Exit, Exit> {
    if flow.mode.contains(Mode::INHERITED) {
        // The host's own packets have passed no ingress hook.
        flows::track(cx, flow, Direction::Forward).map_err(Exit::Stop)?;
        return Ok(Exit::Untouched);
    }
    if flow.mode.contains(Mode::TO_MASQUERADE) {
        // The handshake came by under another tuple. The backend would reset this one, and that
        // reset would be translated into one that ends the client's connection.
        if flow.mode.contains(Mode::CONFIRMED) && cx.key.protocol != Protocol::UDP {
            return Err(Exit::Stop(Counter::EscapedMasquerade));
        }
        claims::masquerade(cx, flow, skb.device()).map_err(Exit::Stop)?;
    }
    cx.translated = flow.outer(&cx.key);
    Ok(Exit::Onward)
}

/// The flow of a packet that bears one of the node's addresses, opened if need be.
#[inline(always)]
fn of_host(skb: Skb, cx: &mut Context) -> Result<&'static mut Flow, Exit> {
    if let Some(flow) = flows::from_client(cx, LOOPBACK) {
        return Ok(flow);
    }
    if cx.packet.kind != Kind::Transport {
        return Err(Exit::Untouched);
    }
    let destination = cx.packet.tuple.to();
    // Translating a forwarded packet here would take it past the firewall's view of its backend.
    let frontend = if skb.is_forwarded() {
        None
    } else {
        balance::frontend(&destination, true)
    };
    let (service, treatment) = match frontend {
        Some(frontend) if cx.packet.can_open() => (frontend.service, frontend.host),
        None if shares_tuples_with_services(cx) => (ServiceId::NONE, Treatment::empty()),
        _ if !role_of(&destination.address).contains(AddressRole::CLUSTER_IP) => {
            return Err(Exit::Untouched);
        }
        _ if skb.is_forwarded() => return Err(Exit::Stop(Counter::DeviceNotCovered)),
        Some(_) => return Err(Exit::Stop(flows::why_unknown(cx))),
        None => return Err(Exit::Stop(Counter::UnknownPort)),
    };
    flows::open(cx, service, treatment, LOOPBACK).map_err(Exit::Stop)?;
    flows::opened(cx, LOOPBACK).map_err(Exit::Stop)
}

/// Whether the replies to this packet could be taken for a Service's traffic: because a masquerade
/// might pick the same tuple, or because they would look like new datagrams for a NodePort.
#[inline(never)]
fn shares_tuples_with_services(cx: &Context) -> bool {
    let tuple = &cx.packet.tuple;
    let is_from_frontend = || {
        tuple.protocol == Protocol::UDP && balance::frontend(&tuple.from(), false).is_some()
 // Conntrack has given an inherited flow's reply its frontend's address.
 && FLOWS.find(&tuple.reversed()).is_none()
    };
    (TARGETS.find(&tuple.to()).is_some() || is_from_frontend())
        && role_of(&tuple.source).contains(AddressRole::LOCAL)
}

#[inline(always)]
fn from_host(skb: Skb, cx: &mut Context, flow: &mut Flow) -> Result<Exit, Exit> {
    if flow.service == ServiceId::NONE {
        cx.translated = flow.outer(&cx.key);
        let turns_around = skb.device() == LOOPBACK && cx.translated != cx.packet.tuple;
        return Ok(if turns_around {
            Exit::Host
        } else {
            Exit::Onward
        });
    }

    let mut exit = Exit::Hop;
    cx.hop = flow.forward.hop;
    if !cx.hop.is_ready_from(LOOPBACK) {
        find_hop_from_host(skb, cx, flow).map_err(Exit::Stop)?;
        exit = Exit::Neighbour;
    }
    cx.translated = flow.outer(&cx.key);
    if cx.hop.to == LOOPBACK {
        Ok(Exit::Host)
    } else if cx.packet.wire_length <= cx.hop.mtu.into() {
        Ok(exit)
    } else {
        // For an address of its own, the host learns only an MTU below that of the address's device.
        if skb.device() == LOOPBACK {
            cx.hop.mtu = cx.hop.mtu.min(LEAST_IPV6_MTU);
        }
        Err(Exit::Stop(Counter::TooBig))
    }
}

#[inline(never)]
fn find_hop_from_host(skb: Skb, cx: &mut Context, flow: &mut Flow) -> Result<(), Counter> {
    cx.translated = flow.inner(&cx.key);
    if role_of(&flow.backend).contains(AddressRole::LOCAL) {
        cx.hop = Hop {
            from: LOOPBACK,
            to: LOOPBACK,
            standing: Standing::READY,
            ..Hop::default()
        };
    } else if !cx
        .query
        .find_hop(skb, &cx.translated, LOOPBACK, &mut cx.hop)
    {
        return Err(Counter::NoRoute);
    }
    if flow.mode.contains(Mode::TO_MASQUERADE) {
        claims::masquerade(cx, flow, cx.hop.to)?;
    }
    flow.forward.hop = cx.hop;
    Ok(())
}
