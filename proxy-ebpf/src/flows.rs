//! Finds flow records, inserts and rechecks them, moves them between the two maps, and removes them.
//!
//! The submodules keep the programs' other state about flows.

pub mod filter;
pub mod fragments;
pub mod hops;
pub mod non_service;
pub mod reverse;
pub mod tickets;
pub mod verdicts;
pub mod young;

use core::hint::black_box;

use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Mode, Phase, Role},
    net::Protocol,
    node::{AddressRole, FastPath},
    observe::EventKind,
    service::{ClientPolicy, ServiceId},
};

use crate::{
    bpf::{
        self,
        global::{global, on_stack},
        maps::{DEVICES, FLOWS, Find as _, IN_USE, NODES, REVERSE, count, value},
        tiers,
    },
    context::Context,
    lb::{algorithms, balance},
    observe,
    packet::parse::{Kind, Part},
};

/// The record with the context's key, if any of its kind was in use when the packet came.
#[inline(always)]
pub fn find(cx: &Context) -> Option<&'static mut Flow> {
    let young = cx.in_use.has_young().then(|| young::find(&cx.key));
    young
        .flatten()
        .or_else(|| cx.in_use.has_hashed().then(|| FLOWS.find(&cx.key))?)
}

/// The record of the flow that the context's packet answers. Its key becomes the context's.
#[inline(always)]
pub fn find_answered(cx: &mut Context) -> Option<&'static mut Flow> {
    let reply = &cx.packet.tuple;
    let flow = if cx.in_use.has_young()
        && let Some(record) = young::owner(reply)
    {
        cx.key = record.key;
        &mut black_box(record).flow
    } else {
        cx.key = (cx.in_use.has_reverse_entries().then(|| REVERSE.find(reply)))??.key;
        // A record that is moving between the maps can slip past one search, but not two.
        FLOWS.find(&cx.key).or_else(|| FLOWS.find(&cx.key))?
    };
    flow.answers_to(reply).then_some(flow)
}

/// Whether `flow` is still the record with the context's key, after all that was read from it.
#[inline(always)]
pub fn is_intact(cx: &Context, flow: &Flow) -> bool {
    bpf::read_last(&flow.check) == Flow::check_of(&cx.key)
}

/// Whether the client's packet may go on with this record. If not, the record is no more.
#[inline(always)]
pub fn stands_for_client(cx: &Context, flow: &mut Flow) -> bool {
    flow.forward.is_fresh(cx.now, &cx.settings) && !cx.packet.segment.opens() || recheck(cx, flow)
}

#[inline(always)]
pub fn stands_for_backend(cx: &Context, flow: &mut Flow) -> bool {
    if !flow.reply.is_fresh(cx.now, &cx.settings) {
        if flow.is_expired(cx.key.protocol, cx.now, &cx.settings.timeouts)
            || has_lost_a_device(cx, flow)
        {
            return false;
        }
        flow.reply.mark_checked(cx.now, &cx.settings);
    }
    true
}

global!(
    /// Ends a flow that must not go on, so that the packet opens another. Returns whether it stands.
    fn recheck(cx: &Context, flow: &mut Flow) -> bool {
        if cx.packet.kind != Kind::Transport {
            return true;
        }
        let protocol = cx.key.protocol;
        // Only a packet that could open a flow picks again, so established connections drain.
        let may_move = cx.packet.can_open();
        let is_over = flow.is_expired(protocol, cx.now, &cx.settings.timeouts)
            || may_move && flow.phase(protocol) == Phase::Closed
            || has_lost_a_device(cx, flow)
            || may_move
                && cx.settings.fast_path == FastPath::POLICY
                && flow.has_outlived_verdict(protocol, cx.now);
        let is_astray =
            !is_over && may_move && flow.service != ServiceId::NONE && !is_served(cx, flow);
        if is_astray && flow.is_unknown_to_conntrack() {
            count(Counter::FlowsHealed);
            observe::flow(cx, flow, EventKind::RESELECTED);
        }
        let may_have_lost_reverse = !flow.mode.intersects(Mode::KEPT | Mode::YOUNG);
        if is_over || is_astray || may_have_lost_reverse && !reverse::renew(cx, flow) {
            end(cx, flow);
            return false;
        }
        // An epoch can pass between a datagram's fragments. The next first fragment does the check.
        if may_move || protocol != Protocol::UDP {
            flow.forward.mark_checked(cx.now, &cx.settings);
        }
        true
    }
);

global!(
    /// A pod's address may pass to another pod, which no verdict speaks for. Connections are in
    /// conntrack by then, but a UDP flow that has had its answer is not.
    fn has_lost_a_device(cx: &Context, flow: &mut Flow) -> bool {
        let is_gone = |device: u32| device != 0 && DEVICES.find(&on_stack(&device)).is_none();
        cx.settings.fast_path == FastPath::POLICY
            && cx.key.protocol == Protocol::UDP
            && flow.mode.contains(Mode::YOUNG)
            && (is_gone(flow.forward.hop.to) || is_gone(flow.reply.hop.to))
    }
);

global!(
    /// Whether the flow's backend still serves its frontend.
    fn is_served(cx: &Context, flow: &mut Flow) -> bool {
        let Some(frontend) = balance::frontend(&cx.key.to()) else {
            return false;
        };
        let state = balance::state_of(frontend.service, &flow.backend(&cx.key));
        // A node that has left takes no packets, and none takes a new connection unless asked to.
        let is_relayed_in_vain = flow.role == Role::RELAYED
            && (NODES.find(&on_stack(&flow.source)).is_none()
                || cx.packet.segment.opens()
                    && !frontend.outside.contains(ClientPolicy::DIRECT_RETURN));
        // The backend's node tells of a relayed datagram's answer only when the next one comes.
        let is_untold = flow.role == Role::RELAYED
            && cx.key.protocol == Protocol::UDP
            && flow.forward.packets < 2;
        let waits_in_vain = state.is_passed_over() && flow.reply.sent.is_empty() && !is_untold;
        let serves = state.keeps_flows() && !is_relayed_in_vain && !waits_in_vain;
        // A Service that was deleted and made again has another ID.
        if serves {
            flow.service = frontend.service;
        }
        serves
    }
);

global!(
    /// Removes the record with the context's key.
    pub fn end(cx: &Context, flow: &mut Flow) {
        algorithms::count_out(flow);
        if flow.mode.contains(Mode::YOUNG) {
            return young::remove(&cx.key);
        }
        reverse::give_up(cx, flow);
        FLOWS.remove(&cx.key);
    }
);

global!(
    /// Begins the record of a flow with the context's key, as the context's draft.
    pub fn draft(cx: &mut Context, role: Role) {
        let flow = &mut cx.draft;
        flow.reset(&cx.key, role, cx.now);
        flow.seed = bpf::random();
        flow.mode.set(Mode::KEPT, role != Role::WATCHED);
        flow.forward.mark_checked(cx.now, &cx.settings);
        flow.reply.mark_checked(cx.now, &cx.settings);
    }
);

/// The same, for a flow to the backend that the context's choice names.
#[inline(always)]
pub fn draft_as_chosen(cx: &mut Context, role: Role) {
    draft(cx, role);
    cx.draft.service = cx.choice.service;
    cx.draft.set_backend(&cx.choice.backend);
    cx.draft.mode.set(Mode::COUNTED, cx.choice.is_counted);
}

global!(
    /// Adds the draft, whose reverse entry must be there already. Fails if there is no room, or if
    /// another CPU has just added a record with its key.
    pub fn file(cx: &Context) -> bool {
        let flow = &cx.draft;
        announce_draft(cx);
        let is_filed = FLOWS.add(&cx.key, flow, flow.mode.contains(Mode::KEPT));
        if is_filed {
            algorithms::count_in(flow);
        }
        is_filed
    }
);

global!(
    /// Adds the draft of an owned flow that keeps its source. Fails as [`young::add`] does.
    pub fn file_young(cx: &mut Context) -> bool {
        cx.draft.mode.remove(Mode::KEPT);
        cx.draft.mode.insert(Mode::YOUNG);
        (cx.draft.mode).set(Mode::TO_THE_NODE, cx.role.contains(AddressRole::LOCAL));
        announce_draft(cx);
        cx.translated = cx.draft.delivered(&cx.key).reversed();
        let is_filed = !(cx.in_use.has_reverse_entries() && reverse::is_held(&cx.translated))
            && young::add(cx);
        if is_filed {
            algorithms::count_in(&cx.draft);
        }
        is_filed
    }
);

#[inline(always)]
fn announce_draft(cx: &Context) {
    if let Some(in_use) = value(IN_USE.get_ptr_mut(0)) {
        in_use.insert(&cx.key, &cx.draft);
    }
}

/// Follows the connection's state, and moves the record if it belongs in the other map. So this is
/// the last thing to do with `flow`.
#[inline(always)]
pub fn track(cx: &mut Context, flow: &mut Flow, direction: Direction) {
    if cx.packet.kind == Kind::Transport {
        observe_packet(cx, flow, direction);
        if flow.mode & (Mode::YOUNG | Mode::COUNTED) != Mode::YOUNG {
            settle(cx, flow);
        }
    }
}

global!(
    pub fn observe_packet(cx: &Context, flow: &mut Flow, direction: Direction) {
        // A datagram counts once.
        if cx.packet.ip.part != Part::LaterFragment {
            let before = flow.phase(cx.key.protocol);
            flow.observe(direction, &cx.packet.segment, cx.now);
            report(cx, flow, before);
        }
    }
);

/// Tells `sluice trace` if the flow's phase has changed.
#[inline(always)]
pub fn report(cx: &Context, flow: &Flow, before: Phase) {
    match flow.phase(cx.key.protocol) {
        Phase::Open if before == Phase::Opening => observe::flow(cx, flow, EventKind::ANSWERED),
        Phase::Closed if before != Phase::Closed => observe::flow(cx, flow, EventKind::CLOSED),
        _ => {}
    }
}

global!(
    /// Does what the flow's phase calls for. A record that finds no room stays where it is.
    pub fn settle(cx: &mut Context, flow: &mut Flow) {
        let protocol = cx.key.protocol;
        if !flow.is_unsettled(protocol) {
            return;
        }
        if flow.phase(protocol) == Phase::Closed {
            algorithms::count_out(flow);
        }
        if !flow.is_in_the_wrong_map(protocol) {
            return;
        }
        let is_kept = !flow.mode.contains(Mode::KEPT);
        if is_kept && tiers::were_just_full() {
            return;
        }
        bpf::copy(&mut cx.draft, flow);
        cx.draft.mode.set(Mode::KEPT, is_kept);
        if !is_intact(cx, flow) {
            return;
        }
        // A record that is kept must never have a reverse entry that can be evicted.
        if is_kept {
            if reverse::refile(cx, &cx.draft, true) && !FLOWS.refile(&cx.key, &cx.draft, true) {
                reverse::refile(cx, &cx.draft, false);
            }
        } else if FLOWS.refile(&cx.key, &cx.draft, false) {
            reverse::refile(cx, &cx.draft, false);
        }
    }
);
