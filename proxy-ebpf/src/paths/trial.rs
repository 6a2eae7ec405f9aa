//! `--fast-path=policy` at egress: sees a trial packet leave netfilter, and stores its verdict.

use proxy_common::{
    hop::NextHop,
    net::Protocol,
    verdict::{STAMP, STAMP_MASK, STAMP_OF_OTHERS},
};

use crate::{
    bpf::{
        self,
        global::global,
        maps::{Find as _, SURVEYED},
    },
    context::{Context, Trial},
    fib::{self, routed_as},
    flows::{tickets::Ticket, verdicts},
    packet::{headers::same_mac, skb::Skb},
    paths::learn,
};

#[inline(always)]
pub fn is_stamped(skb: Skb) -> bool {
    matches!(skb.priority() & STAMP_MASK, STAMP | STAMP_OF_OTHERS)
}

/// Returns whether netfilter has judged the packet as the first of a plain flow.
#[inline(always)]
pub fn take_stamp(skb: Skb) -> bool {
    let priority = skb.priority();
    if is_stamped(skb) {
        skb.set_priority(priority & !STAMP_MASK);
    }
    priority & STAMP_MASK == STAMP
}

/// For a packet that came in as the ticket says, and leaves with the context's translated tuple.
#[inline(always)]
pub fn see_come_out(skb: Skb, cx: &mut Context, ticket: &Ticket, is_stamped: bool) {
    if ticket.is(Trial::FirstPacket) {
        if may_be_tried(cx, ticket, is_stamped) && describe_hop(skb, cx, ticket) {
            await_answer(cx, ticket);
        }
    } else if ticket.is(Trial::Answer)
        && copy_awaiting(skb, cx, ticket)
        && describe_hop(skb, cx, ticket)
    {
        conclude(cx);
    }
}

global!(
    /// Sets the context's pair.
    fn may_be_tried(cx: &mut Context, ticket: &Ticket, is_stamped: bool) -> bool {
        cx.pair
            .set(ticket.device, &ticket.tuple, &cx.translated.to());
        // A bridge has flooded it, so the port that it was first seen on may be any.
        if ticket.sightings > 1 {
            verdicts::remove(cx);
            return false;
        }
        is_stamped
            && cx.translated.from() == ticket.tuple.from()
            && verdicts::find(cx).is_none_or(|it| !it.may_be_reused(cx.now, &cx.settings))
    }
);

global!(
    fn await_answer(cx: &mut Context, ticket: &Ticket) {
        // Once conntrack had a flow, a bridge without netfilter would take its replies past it.
        if cx.settings.unfiltered_bridges.carry(&cx.translated.source)
            && routed_as(cx.hop.from) == routed_as(cx.hop.to)
        {
            return;
        }
        (cx.verdict.check, cx.verdict.given) = (cx.pair.digest(), ticket.issued);
        (cx.verdict.forward, cx.verdict.reply) = (cx.hop, NextHop::default());
        verdicts::file(cx);
        verdicts::await_answer(&cx.translated.reversed());
    }
);

global!(
    /// Sets the context's pair, and its verdict if that waits for an answer.
    fn copy_awaiting(skb: Skb, cx: &mut Context, ticket: &Ticket) -> bool {
        cx.key = cx.translated.reversed();
        cx.pair.set(skb.device(), &cx.key, &ticket.tuple.from());
        let Some(verdict) = verdicts::find(cx) else {
            return false;
        };
        cx.verdict = *verdict;
        cx.verdict.reply.is_ready == 0
            && cx.translated.to() == ticket.tuple.to()
            && bpf::read_last(&verdict.check) == cx.pair.digest()
    }
);

global!(
    fn conclude(cx: &mut Context) {
        cx.verdict.reply = cx.hop;
        // The programs cannot fragment.
        if cx.key.protocol == Protocol::TCP || cx.hop.mtu == cx.verdict.forward.mtu {
            verdicts::file(cx);
        }
    }
);

/// Sets the context's hop. A flow that the programs own cannot go back to netfilter, and asks the
/// FIB whenever its hop lapses. So this fails unless the FIB says what netfilter and routing did.
#[inline(always)]
fn describe_hop(skb: Skb, cx: &mut Context, ticket: &Ticket) -> bool {
    if !learn::describe_hop(skb, cx, ticket) {
        return false;
    }
    set_hop_aside(cx, ticket);
    fib::find_hop(skb, cx, ticket.device) && is_as_the_fib_says(cx)
}

global!(
    fn set_hop_aside(cx: &mut Context, ticket: &Ticket) {
        cx.seen_hop = cx.hop;
        // Routing comes before the source is translated.
        cx.translated.source = ticket.tuple.source;
    }
);

global!(
    /// Makes the hop that was seen the context's again, with the FIB's MTU.
    fn is_as_the_fib_says(cx: &mut Context) -> bool {
        let neighbour = |[first, second, third, ..]: [u16; 6]| [first, second, third];
        // A mark may lead to another table, which the programs' question does not.
        let is_same = routed_as(cx.seen_hop.to) == cx.hop.to
            && (cx.seen_hop.mark == 0
                || same_mac(neighbour(cx.hop.macs), neighbour(cx.seen_hop.macs)));
        cx.seen_hop.mtu = cx.hop.mtu;
        cx.hop = cx.seen_hop;
        is_same && SURVEYED.find(&cx.hop.from).is_some()
    }
);
