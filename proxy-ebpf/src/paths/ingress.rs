//! Decides what becomes of an incoming packet, before netfilter sees it.
//!
//! Either the program translates the packet and sends it on, or netfilter gets it as it came.

use proxy_common::{
    flow::{Direction, Role},
    node::{AddressRole, DeviceRole, FastPath},
    segment::Control,
    service::{ClientPolicy, ServiceId},
};

use crate::{
    actions::exit::Exit,
    bpf::{
        global::global,
        maps::{DEVICES, FLOWS, Find as _},
    },
    context::Context,
    flows::{self, filter, tickets, young},
    lb::sample,
    packet::{encap, headers::same_mac, parse::Kind, skb::Skb, tag::Tag},
    paths::{admit, dsr, fast, owned, passing, reuse},
};

/// `tag` is what the packet came with. `Err` is a decision too, made early.
#[inline(always)]
pub fn decide(skb: Skb, cx: &mut Context, tag: Tag) -> Result<Exit, Exit> {
    if tag == Tag::STATE_UPDATE {
        return Err(dsr::send_state_update(skb, cx));
    }
    if encap::may_be_around(&cx.packet) {
        dsr::receive(skb, cx)?;
    }
    let is_probe = tag == Tag::PROBE;
    let mut has_entry = is_probe;
    if !is_probe
        && cx.settings.has_fast_path()
        && let Some(entry) = filter::find_entry(&cx.packet.tuple)
    {
        match fast::take(skb, cx, entry) {
            Exit::Onward => has_entry = true,
            exit => return Ok(exit),
        }
    }
    let exit = without_fast_path(skb, cx, has_entry, is_probe);
    // Without its ticket, the egress program would take a probe for a real segment.
    Ok(if is_probe && !skb.tag().is_ticket_of_probe() {
        Exit::Spent
    } else {
        exit
    })
}

/// The steps are called from here, one after the other, since nested calls soon use up the stack.
#[inline(always)]
fn without_fast_path(skb: Skb, cx: &mut Context, has_entry: bool, is_probe: bool) -> Exit {
    let is_routed = skb.is_for_this_device() || {
        // Any other frame, such as a macvlan's, never meets the node's netfilter.
        let port = DEVICES
            .find(&skb.device())
            .filter(|it| it.role.contains(DeviceRole::BRIDGE_PORT));
        let Some(port) = port.filter(|_| skb.is_for_another_device()) else {
            return Exit::Onward;
        };
        same_mac(cx.received_by, port.mac)
    };
    cx.find_role();
    let known = if cx.in_use.is_empty() || is_for_the_node(cx) {
        Ok(())
    } else {
        by_record(skb, cx, is_routed)
    };
    match known {
        Ok(()) if !is_probe => {
            if choose(skb, cx, is_routed, has_entry)
                && open(skb, cx)
                && let exit = send_first(skb, cx)
                && exit != Exit::Onward
            {
                return exit;
            }
        }
        Ok(()) | Err(Exit::Onward) => {}
        Err(exit) => return exit,
    }
    if !is_for_the_node(cx) {
        filter::note(cx);
    }
    if cx.needs_ticket || is_probe {
        tickets::issue(skb, cx, is_probe);
        if has_entry {
            fast::flag_answer(skb, cx);
        }
    } else if !has_entry {
        fast::sample(cx);
    }
    Exit::Onward
}

/// Whether the packet is for an address of the node's, which no record has.
#[inline(always)]
fn is_for_the_node(cx: &Context) -> bool {
    // A Service's address may have come to the node after a flow was opened.
    cx.role & (AddressRole::OF_SERVICES | AddressRole::LOCAL) == AddressRole::LOCAL
        && cx.settings.fast_path == FastPath::POLICY
        && cx.in_use.has_only_pods_flows()
}

/// For a packet that no record speaks for. Returns whether the context's choice names a backend.
#[inline(always)]
fn choose(skb: Skb, cx: &mut Context, is_routed: bool, has_entry: bool) -> bool {
    let reuses = match cx.settings.fast_path {
        FastPath::POLICY => !cx.role.contains(AddressRole::LOCAL),
        // Only the flows that come for an endpoint on this node need a verdict.
        FastPath::ALL => cx.role.is_empty(),
        _ => false,
    };
    let may_reuse = reuses && !reuse::note_answer(cx) && !has_entry && cx.packet.can_open();
    is_routed && (may_reuse && reuse::choose(skb, cx) || admit::choose(skb, cx, has_entry))
}

global!(
    /// Opens a flow to the context's choice past netfilter, or else tells the table of that choice.
    fn open(skb: Skb, cx: &mut Context) -> bool {
        let is_open = cx.choice.may_be_owned
            && !sample::take(cx)
            && if cx.settings.fast_path == FastPath::POLICY || cx.choice.service == ServiceId::NONE
            {
                reuse::open(cx)
            } else if cx.choice.policy.contains(ClientPolicy::DIRECT_RETURN) {
                dsr::open_past_netfilter(skb, cx)
            } else {
                owned::open(skb, cx)
            };
        if !is_open {
            admit::hint(skb, cx);
        }
        is_open
    }
);

global!(
    /// For the packet that has just opened a flow.
    fn send_first(skb: Skb, cx: &mut Context) -> Exit {
        match young::find(&cx.key).or_else(|| FLOWS.find(&cx.key)) {
            Some(flow) if flow.role == Role::RELAYED => dsr::relay(skb, cx, flow, skb.device()),
            Some(flow) => owned::forward(skb, cx, flow, Direction::Forward),
            None => Exit::Onward,
        }
    }
);

global!(
    /// Returns `Ok` if no record says what becomes of the packet.
    fn by_record(skb: Skb, cx: &mut Context, is_routed: bool) -> Result<(), Exit> {
        if cx.packet.kind == Kind::Portless {
            return Ok(());
        }
        cx.key = cx.packet.tuple;
        let may_be_reply = !cx.packet.segment.opens() && cx.role != AddressRole::CLUSTER_IP;
        let is_reply = cx.packet.segment.control == Control::SYN | Control::ACK;
        if is_routed
            && !is_reply
            && let Some(flow) = flows::find(cx)
        {
            cx.service = flow.service;
            if cx.was_encapsulated {
                return Err(Exit::Onward);
            }
            if !flows::stands_for_client(cx, flow) {
                return Ok(());
            }
            return match flow.role {
                Role::OWNED => Err(owned::forward(skb, cx, flow, Direction::Forward)),
                Role::RELAYED if cx.packet.segment.opens() => Err(dsr::reopen(skb, cx, flow)),
                Role::RELAYED => Err(dsr::relay(skb, cx, flow, skb.device())),
                // The egress program follows this direction.
                Role::PASSING => Ok(()),
                _ => {
                    flows::track(cx, flow, Direction::Forward);
                    Err(Exit::Onward)
                }
            };
        }
        if may_be_reply
            && let Some(flow) = flows::find_answered(cx)
            && flows::stands_for_backend(cx, flow)
        {
            cx.service = flow.service;
            return Err(match flow.role {
                Role::OWNED => owned::forward(skb, cx, flow, Direction::Reply),
                _ => passing::undo(skb, cx, flow, is_routed),
            });
        }
        Ok(())
    }
);
