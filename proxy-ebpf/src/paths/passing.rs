//! Corrects flows on the kernel path in two cases that conntrack cannot handle.
//!
//! Conntrack does not know the flows that the programs own, so it may give a new flow one of their
//! tuples. Sluice gives that flow another source port at egress, and restores the original before
//! netfilter sees a reply.
//!
//! And without bridge netfilter, conntrack never sees a reply from a backend on the client's own
//! bridge. Sluice readdresses such a reply to the bridge, so that the node routes it.

use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Mode, Role},
    net::Scope,
    node::{AddressRole, DeviceRole},
};

use crate::{
    actions::{exit::Exit, rewrite},
    bpf::{
        global::global,
        maps::{DEVICES, FLOWS, Find as _, TARGETS, role_of},
        repeat,
    },
    context::Context,
    fib::routed_as,
    flows::{self, filter, reverse, young},
    packet::{
        frame::Frame as _,
        headers::Ethernet,
        parse::{Kind, Part},
        skb::Skb,
    },
};

const PORT_ATTEMPTS: u32 = 2048;
/// The flow has no other path to take. So from this attempt on it makes do with a closed flow's
/// tuple, and with the map that evicts.
const LAST_RESORT_FROM: u32 = 128;

global!(
    /// At egress. The context's translated tuple is then the one that the packet leaves with.
    pub fn touch_up(skb: Skb, cx: &mut Context) -> Result<(), Counter> {
        cx.key = cx.packet.tuple;
        let stays_on_bridge = note_scope(skb, cx);
        let flow = cx.in_use.has(Role::PASSING).then(|| FLOWS.find(&cx.key));
        let mut flow = flow.flatten().filter(|it| it.role == Role::PASSING);
        if let Some(known) = flow.as_deref_mut()
            && !flows::stands_for_client(cx, known)
        {
            flow = None;
        }
        if flow.is_none() && needs_record(cx, stays_on_bridge) {
            open(cx, stays_on_bridge)?;
            flow = FLOWS.find(&cx.key);
        }
        cx.translated = cx.packet.tuple;
        let Some(flow) = flow else { return Ok(()) };
        cx.translated = flow.delivered(&cx.key);
        flows::is_intact(cx, flow)
            .then_some(())
            .ok_or(Counter::LostRace)?;
        flows::track(cx, flow, Direction::Forward);
        retuple(skb, cx)
    }
);

global!(
    /// Sets the scope of the context's key. Returns whether the packet leaves by the bridge that it
    /// came in by, and conntrack does not see that bridge's frames.
    fn note_scope(skb: Skb, cx: &mut Context) -> bool {
        cx.key.scope = Scope::ROUTED;
        let from = skb.came_in_by();
        if !cx.settings.unfiltered_bridges.carry(&cx.key.source) || from == 0 {
            return false;
        }
        let port = DEVICES
            .find(&skb.device())
            .filter(|it| it.role.contains(DeviceRole::BRIDGE_PORT));
        let stays = port.is_some_and(|port| port.routed_as == routed_as(from));
        if stays && routed_as(from) != from {
            cx.key.scope = Scope::BRIDGED;
        }
        stays
    }
);

global!(
    fn needs_record(cx: &Context, stays_on_bridge: bool) -> bool {
        let (packet, tuple) = (&cx.packet, &cx.packet.tuple);
        if packet.kind != Kind::Transport || packet.ip.part == Part::LaterFragment {
            return false;
        }
        // A flow that is bridged straight to a backend is recorded so that none takes its tuple.
        let is_detour_or_clash = stays_on_bridge
            && TARGETS.find(&tuple.to()).is_some()
            && !role_of(&tuple.source).contains(AddressRole::LOCAL);
        is_detour_or_clash || packet.can_open() && is_held_by_another(cx)
    }
);

#[inline(always)]
fn is_held_by_another(cx: &Context) -> bool {
    let reply = cx.packet.tuple.reversed();
    young::owner(&reply).is_some() || cx.in_use.has_reverse_entries() && reverse::is_held(&reply)
}

global!(
    fn open(cx: &mut Context, stays_on_bridge: bool) -> Result<(), Counter> {
        flows::draft(cx, Role::PASSING);
        cx.draft.mode.set(
            Mode::DETOURED,
            stays_on_bridge && cx.key.scope == Scope::ROUTED,
        );
        // A connection that is under way cannot change its port.
        let attempts = if cx.packet.can_open() {
            PORT_ATTEMPTS
        } else {
            LAST_RESORT_FROM + 1
        };
        let mut is_open = false;
        repeat::until(attempts, |attempt| {
            is_open = try_port(cx, attempt);
            is_open
        });
        if is_open || !cx.packet.can_open() {
            Ok(())
        } else {
            Err(Counter::PortsExhausted)
        }
    }
);

global!(
    /// Returns whether the flow has a record now. Each of the two stages begins with its own port.
    fn try_port(cx: &mut Context, attempt: u32) -> bool {
        let is_last_resort = attempt >= LAST_RESORT_FROM;
        cx.draft.mode.set(Mode::KEPT, !is_last_resort);
        cx.draft.source_port = cx.key.source_port;
        if attempt != 0 && attempt != LAST_RESORT_FROM {
            cx.draft.source_port = cx.draft.candidate_port(attempt, cx.settings.source_ports);
            cx.translated = cx.draft.delivered(&cx.key);
            if !cx.packet.can_open() || filter::may_be_taken(&cx.translated) {
                return false;
            }
        }
        cx.translated = cx.draft.delivered(&cx.key).reversed();
        if young::owner(&cx.translated).is_some()
            || !reverse::acquire(cx, &cx.draft, is_last_resort)
        {
            return false;
        }
        flows::file(cx) || reverse::withdraw_draft(cx, Role::PASSING)
    }
);

global!(
    /// At ingress, for a reply. Netfilter gets it as if the request had left untouched.
    pub fn undo(skb: Skb, cx: &mut Context, flow: &mut Flow, is_routed: bool) -> Exit {
        if !is_routed
            && flow.mode.contains(Mode::DETOURED)
            && let Some(port) = DEVICES.find(&skb.device())
        {
            skb.with(0, |link: &mut Ethernet| link.destination = port.mac);
        }
        cx.translated = cx.key.reversed();
        flows::track(cx, flow, Direction::Reply);
        retuple(skb, cx).map_or_else(Exit::Stop, |()| Exit::Onward)
    }
);

#[inline(always)]
fn retuple(skb: Skb, cx: &Context) -> Result<(), Counter> {
    if cx.translated == cx.packet.tuple {
        return Ok(());
    }
    rewrite::packet(skb, cx, false).ok_or(Counter::RewriteFailed)
}
