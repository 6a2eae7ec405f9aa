//! Handles a packet that has no flow record. If it may begin a Service's flow, this picks its
//! backend for Maglev, least connections or `--fast-path=all`. A flow that takes the kernel path
//! carries that choice to the nftables table as a hint.

use proxy_common::{
    balance::Algorithm,
    flow::{Direction, Role},
    hint,
    node::{AddressRole, FastPath},
    service::{ClientPolicy, ServiceId},
};

use crate::{
    bpf::{
        global::global,
        maps::{FLOWS, Find as _, SERVICES},
    },
    context::Context,
    fib::{self, routed_as},
    flows,
    lb::balance,
    packet::{
        frame::Frame as _,
        headers::{Ethernet, same_mac},
        parse::Kind,
        skb::Skb,
        tag::Tag,
    },
    paths::owned,
};

/// Returns whether the context's choice names a backend. A packet that `has_entry` in the fast
/// path's cache is of a flow that conntrack knows.
#[inline(always)]
pub fn choose(skb: Skb, cx: &mut Context, has_entry: bool) -> bool {
    // Only direct server return takes up a connection in its middle.
    let may_be_relayed =
        (cx.role).intersects(AddressRole::LOAD_BALANCER | AddressRole::EXTERNAL_IP);
    !cx.role.difference(AddressRole::LOCAL).is_empty()
        && !cx.was_encapsulated
        && (cx.packet.can_open() || may_be_relayed)
        && choose_for_frontend(skb, cx, has_entry)
}

global!(
    fn choose_for_frontend(skb: Skb, cx: &mut Context, has_entry: bool) -> bool {
        let role = cx.role;
        let frontend = balance::frontend_with(role, &cx.packet.tuple.to());
        let Some(frontend) = frontend.filter(|_| cx.packet.kind == Kind::Transport) else {
            let is_balancers = role & (AddressRole::LOAD_BALANCER | AddressRole::LOCAL)
                == AddressRole::LOAD_BALANCER;
            if is_balancers && cx.packet.kind != Kind::Error && would_loop(skb, cx) {
                skb.set_tag(Tag::LOOPING);
            }
            return false;
        };
        (cx.service, cx.choice.service) = (frontend.service, frontend.service);
        let Some(service) = SERVICES.find(&cx.service) else {
            return false;
        };
        let may_own =
            cx.settings.fast_path == FastPath::ALL && !has_entry && owned::can_serve(service, role);
        let is_direct = frontend.outside.contains(ClientPolicy::DIRECT_RETURN);
        if !may_own && !is_direct && !service.algorithm.needs_hint() {
            return false;
        }
        let client = balance::client_kind(&cx.packet.tuple.source, skb.device());
        cx.choice.policy = frontend.policy(client);
        cx.key = cx.packet.tuple;
        let is_direct = cx.choice.policy.contains(ClientPolicy::DIRECT_RETURN);
        // With Maglev this node picks the backend that the connection's last node did.
        let may_join = is_direct && service.algorithm == Algorithm::MAGLEV;
        if !cx.packet.can_open() && !may_join {
            return false;
        }
        cx.needs_ticket |= is_direct && cx.packet.is_plain();
        cx.choice.may_be_owned = may_own && cx.packet.can_open();
        cx.choice.chance = balance::chance_of(&cx.packet, cx.now);
        // Whatever is to be refused, the table refuses.
        (cx.choice.may_be_owned || service.algorithm.needs_hint())
            && balance::choose(&cx.key, &mut cx.choice).is_ok()
    }
);

global!(
    /// For a flow that takes the kernel path with the context's choice.
    pub fn hint(skb: Skb, cx: &mut Context) {
        if cx.choice.service == ServiceId::NONE {
            return;
        }
        let is_local = cx.choice.policy.contains(ClientPolicy::LOCAL_SET);
        skb.set_priority(hint::of_slot(is_local, cx.choice.index));
        if cx.choice.is_counted && FLOWS.find(&cx.key).is_none() {
            flows::draft_as_chosen(cx, Role::WATCHED);
            cx.draft
                .observe(Direction::Forward, &cx.packet.segment, cx.now);
            flows::file(cx);
        }
    }
);

global!(
    /// Whether the packet would be routed back to the neighbour that sent it. A device with no link
    /// addresses does not tell, and may be the hub of a VPN.
    fn would_loop(skb: Skb, cx: &mut Context) -> bool {
        cx.translated = cx.packet.tuple;
        cx.packet.ip.offset != 0
            && fib::leaves_by(skb, cx, routed_as(skb.device()))
            && skb.with(0, |link: &mut Ethernet| {
                same_mac(link.source, cx.query.next_hop_mac)
            }) == Some(true)
    }
);
