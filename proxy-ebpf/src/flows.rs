//! A flow's life in the maps: opened, checked now and then, confirmed, and ended.

use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Mode, Phase},
    net::Protocol,
    node::{FastPath, LOOPBACK},
    service::{EndpointState, ServiceId, Treatment},
};

use crate::{
    balance, claims,
    context::Context,
    debug,
    maps::{FLOWS, count},
    parse::Kind,
    route::routed_as,
};

/// The flow that this packet continues from its client, if it has one that still stands. The
/// packet came in by `device`, or by [`LOOPBACK`] from the host.
#[inline(always)]
pub fn from_client(cx: &mut Context, device: u32) -> Option<&'static mut Flow> {
    let flow = FLOWS
        .find_hot(&cx.packet.tuple)
        .filter(|flow| comes_by(flow, device))?;
    cx.key = cx.packet.tuple;
    let is_settled = flow.forward.is_fresh(cx.now, &cx.settings) && !cx.packet.segment.opens();
    (is_settled || recheck(cx, flow, device)).then_some(flow)
}

/// The flow that this packet answers, if it has one that still stands.
#[inline(always)]
pub fn from_backend(cx: &mut Context) -> Option<&'static mut Flow> {
    let flow = claims::owner(&cx.packet.tuple, &mut cx.key)?;
    if !flow.reply.is_fresh(cx.now, &cx.settings) {
        if flow.is_expired(cx.key.protocol, cx.now, &cx.settings.timeouts) {
            return None;
        }
        flow.reply.mark_checked(cx.now, &cx.settings);
    }
    Some(flow)
}

/// Ends a flow that must not go on, so that the packet opens another. Gives whether it stands.
#[inline(never)]
fn recheck(cx: &Context, flow: &mut Flow, device: u32) -> bool {
    if cx.packet.kind != Kind::Transport {
        return true;
    }
    let protocol = cx.key.protocol;
    // Only a packet that could open a flow picks again, so established connections drain.
    let may_move = cx.packet.can_open();
    let is_over = flow.is_expired(protocol, cx.now, &cx.settings.timeouts)
        || may_move && flow.phase(protocol) == Phase::Closed;
    let is_astray = !is_over && may_move && !leads_to_a_serving_backend(cx, flow);
    if is_astray {
        count(Counter::FlowsHealed);
    }
    let has_its_tuples = || flow.mode.contains(Mode::CONFIRMED) || claims::renew(cx, flow);
    if is_over || is_astray || !has_its_tuples() {
        FLOWS.remove(&cx.key);
        claims::give_up(cx, flow);
        return false;
    }
    // An epoch can pass between a datagram's fragments. The next first fragment does the check.
    if may_move || protocol != Protocol::UDP {
        flow.forward.mark_checked(cx.now, &cx.settings);
        flow.client_device = routed_as(device);
    }
    true
}

/// For a flow that is no Service's: whether its destination is still no frontend.
#[inline(always)]
fn leads_to_a_serving_backend(cx: &Context, flow: &mut Flow) -> bool {
    let Some(frontend) = balance::frontend(&cx.key.to(), flow.mode.contains(Mode::FROM_HOST))
    else {
        return flow.service == ServiceId::NONE;
    };
    let state = balance::state_of(frontend.service, &flow.backend(&cx.key));
    let serves = state.keeps_flows();
    // A Service that was deleted and made again has another ID.
    if serves && flow.service != ServiceId::NONE {
        flow.service = frontend.service;
    }
    serves
}

/// Opens a flow for this packet, with `device` as in [`from_client`].
///
/// With [`ServiceId::NONE`] the flow keeps its destination. It is recorded so that a Service's flow
/// to the same backend cannot take its tuple, or so that it gets another port if one already has.
#[inline(never)]
pub fn open(
    cx: &mut Context,
    service: ServiceId,
    treatment: Treatment,
    device: u32,
) -> Result<(), Counter> {
    cx.key = cx.packet.tuple;
    cx.draft = Flow::default();
    cx.draft.backend = cx.key.destination;
    cx.draft.backend_port = cx.key.destination_port;
    cx.draft.mode.set(Mode::FROM_HOST, device == LOOPBACK);
    if service != ServiceId::NONE {
        balance::choose(cx, service, treatment)?;
        cx.draft.mode |= mode(cx, service, treatment);
    }

    let flow = &mut cx.draft;
    flow.service = service;
    flow.opened_at = cx.now;
    flow.client_device = routed_as(device);
    flow.seed = balance::random();
    flow.forward.seen_at = cx.now;
    flow.forward.mark_checked(cx.now, &cx.settings);
    flow.reply = flow.forward;

    let port = claims::free_port(cx, &cx.draft, &cx.key.source, cx.key.source_port);
    if port == 0 {
        return Err(Counter::PortsExhausted);
    }
    cx.draft.inner_port = port;
    cx.draft.outer_port = port;
    cx.draft.outer_source = cx.key.source;

    // If another CPU has just opened this flow, its record stands and serves this packet too.
    if FLOWS.add(&cx.key, &cx.draft) && service != ServiceId::NONE {
        count(Counter::FlowsOpened);
        debug::opened(cx);
    }
    Ok(())
}

#[inline(always)]
fn mode(cx: &Context, service: ServiceId, treatment: Treatment) -> Mode {
    // A pod that is its own backend would take the packet for one of its own.
    let is_hairpin = cx.draft.backend == cx.key.source;
    let masquerade = is_hairpin || treatment.contains(Treatment::MASQUERADE);

    // A shortcut skips the CNI's masquerade too, so it is only for flows that can do without.
    let shortcut = cx.settings.fast_path == FastPath::ALL
        && !cx.draft.mode.contains(Mode::FROM_HOST)
        && cx.packet.is_plain()
        && (masquerade
            || balance::state_of(service, &cx.draft.backend(&cx.key))
                .contains(EndpointState::ON_POD_NETWORK));

    let mut mode = Mode::empty();
    mode.set(Mode::TO_MASQUERADE, masquerade);
    mode.set(Mode::SHORTCUT, shortcut);
    mode
}

/// Why this packet found no flow. One that was being confirmed just then must not be reset.
#[inline(always)]
pub fn why_unknown(cx: &Context) -> Counter {
    match FLOWS.find(&cx.packet.tuple) {
        Some(_) => Counter::LostRace,
        None => Counter::UnknownConnection,
    }
}

/// The flow that [`open`] has just made, or the one that was there first.
#[inline(always)]
pub fn opened(cx: &Context, device: u32) -> Result<&'static mut Flow, Counter> {
    let flow = FLOWS.find(&cx.key).filter(|flow| comes_by(flow, device));
    flow.ok_or(Counter::LostRace)
}

/// A packet from elsewhere that bears the host's address is none of the host's.
#[inline(always)]
fn comes_by(flow: &Flow, device: u32) -> bool {
    flow.mode.contains(Mode::FROM_HOST) == (device == LOOPBACK)
}

/// Follows the connection's state, and moves the record if that has changed its table. So this is
/// the last thing to do with `flow`.
#[inline(always)]
pub fn track(cx: &mut Context, flow: &mut Flow, direction: Direction) -> Result<(), Counter> {
    if cx.packet.kind != Kind::Transport {
        return Ok(());
    }
    flow.observe(direction, &cx.packet.segment, cx.now);
    if !flow.is_misfiled(cx.key.protocol) {
        return Ok(());
    }
    // A flow that is no Service's does without a place.
    let needs_a_place = flow.service != ServiceId::NONE;
    if !refile(cx, flow) && needs_a_place {
        return Err(Counter::FlowTableFull);
    }
    Ok(())
}

#[inline(never)]
fn refile(cx: &mut Context, flow: &Flow) -> bool {
    cx.draft = *flow;
    cx.draft.mode.toggle(Mode::CONFIRMED);
    let flow = &cx.draft;
    if !flow.mode.contains(Mode::CONFIRMED) {
        FLOWS.release(&cx.key, flow);
        return claims::refile(cx, flow, false);
    }
    // Claims first: a confirmed flow must never have one that can be evicted.
    let confirmed =
        claims::renew(cx, flow) && claims::refile(cx, flow, true) && FLOWS.confirm(&cx.key, flow);
    if !confirmed && claims::renew(cx, flow) {
        claims::refile(cx, flow, false);
    }
    confirmed
}
