//! Decides what becomes of an outgoing packet, after netfilter has seen it.

use proxy_common::{
    counter::Counter,
    flow::{Direction, Role},
    hint,
    node::{AddressRole, FastPath},
    segment::Control,
};

use crate::{
    actions::exit::Exit,
    bpf::{
        global::global,
        maps::{FLOWS, IN_USE, SETTINGS, role_of},
    },
    context::Context,
    flows::{self, filter, tickets},
    packet::{parse::Kind, skb::Skb, tag::Tag},
    paths::{dsr, learn, passing, trial},
};

/// On most nodes, only the few packets that the ingress program has tagged need a look.
#[inline(always)]
pub fn is_of_interest(skb: Skb) -> bool {
    let sees_every_flow = || {
        let (Some(settings), Some(&in_use)) = (SETTINGS.get(0), IN_USE.get(0)) else {
            return false;
        };
        let follows_records = match settings.fast_path {
            FastPath::ALL => true,
            // Only a new, forwarded flow can clash with a pod's, and that has a stamp.
            FastPath::POLICY => !in_use.has_only_pods_flows(),
            _ => !in_use.is_empty(),
        };
        follows_records || !settings.unfiltered_bridges.is_empty()
    };
    let tag = skb.tag();
    tag != Tag::DONE
        && (tag.is_ours()
            || skb.priority() == hint::RELAY
            || trial::is_stamped(skb)
            || sees_every_flow())
}

/// `tag` is what the packet came with.
#[inline(always)]
pub fn decide(skb: Skb, cx: &mut Context, tag: Tag) -> Exit {
    if tag == Tag::LOOPING
        && role_of(&cx.packet.ip.destination).contains(AddressRole::LOAD_BALANCER)
    {
        return Exit::Stop(Counter::RoutingLoop);
    }
    let (ticket, is_stamped) = (tickets::redeem(tag), trial::take_stamp(skb));
    if skb.priority() == hint::ANSWER {
        skb.set_priority(0);
    } else if skb.priority() == hint::RELAY {
        skb.set_priority(0);
        if let Some(ticket) = ticket.filter(|_| !tag.is_ticket_of_probe())
            && let exit = dsr::begin(skb, cx, ticket)
            && exit != Exit::Onward
        {
            return exit;
        }
    }
    if cx.packet.kind == Kind::Portless {
        return Exit::Onward;
    }
    filter::note(cx);
    if cx.in_use.has(Role::WATCHED) || cx.in_use.has(Role::DECAPSULATED) {
        see_reply(skb, cx);
    }
    cx.translated = cx.packet.tuple;
    let may_need_touch = cx.in_use.has(Role::PASSING)
        || (cx.in_use.has_young() || cx.in_use.has(Role::OWNED)) && cx.packet.can_open()
        || !cx.settings.unfiltered_bridges.is_empty();
    if may_need_touch && let Err(reason) = passing::touch_up(skb, cx) {
        return Exit::Stop(reason);
    }
    if let Some(ticket) = ticket {
        learn::see_come_out(skb, cx, ticket);
        if cx.translated == cx.packet.tuple {
            trial::see_come_out(skb, cx, ticket, is_stamped);
        }
    }
    Exit::Onward
}

global!(
    /// Follows the backend's side of a flow that conntrack translates, and that has a record.
    fn see_reply(skb: Skb, cx: &mut Context) {
        cx.key = cx.packet.tuple.reversed();
        if let Some(flow) = FLOWS
            .find(&cx.key)
            .filter(|flow| !flow.is_unknown_to_conntrack())
        {
            // No packet of the client's follows a reset, to bring the first node its state update.
            if flow.role == Role::DECAPSULATED && cx.packet.segment.control.contains(Control::RST) {
                skb.receive_copy(Tag::STATE_UPDATE);
            }
            flows::track(cx, flow, Direction::Reply);
        }
    }
);
