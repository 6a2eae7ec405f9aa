//! The reverse entries, which lead from a reply's tuple to its flow. No two flows share a tuple.

use proxy_common::{
    flow::{Flow, Mode, Phase, ReverseEntry, Role},
    net::Tuple,
};

use crate::{
    bpf::{
        global::{global, on_stack},
        maps::{FLOWS, REVERSE},
    },
    context::Context,
    lb::algorithms,
};

/// Whether a flow in the hash maps gets the replies that have this tuple.
#[inline(always)]
pub fn is_held(reply: &Tuple) -> bool {
    let holder = REVERSE.find(reply).and_then(|entry| FLOWS.find(&entry.key));
    holder.is_some_and(|holder| holder.answers_to(reply))
}

global!(
    /// Gives `flow`, which has the context's key, its reverse entry. Fails if a live flow has that
    /// tuple, or if there is no room. A closed flow yields only to `takes_closed`, since the
    /// backend may hold its tuple in TIME-WAIT.
    pub fn acquire(cx: &Context, flow: &Flow, takes_closed: bool) -> bool {
        let reply = &on_stack(&flow.delivered(&cx.key).reversed());
        let is_kept = flow.mode.contains(Mode::KEPT);
        if let Some(entry) = REVERSE.find(reply) {
            if entry.key == cx.key {
                return REVERSE.refile(reply, &ReverseEntry::new(&cx.key, cx.now), is_kept);
            }
            let holder = &entry.key;
            match FLOWS.find(holder) {
                Some(other) if other.answers_to(reply) => {
                    let gives_way = other.is_expired(reply.protocol, cx.now, &cx.settings.timeouts)
                        || takes_closed && other.phase(reply.protocol) == Phase::Closed;
                    if !gives_way {
                        return false;
                    }
                    algorithms::count_out(other);
                    FLOWS.remove(holder);
                }
                _ if entry.is_new(cx.now) => return false,
                _ => {}
            }
            REVERSE.remove(reply);
        }
        // Another CPU may be opening the same flow.
        REVERSE.add(reply, &ReverseEntry::new(&cx.key, cx.now), is_kept)
            || REVERSE.find(reply).is_some_and(|entry| entry.key == cx.key)
    }
);

/// Makes sure of a reverse entry that may have been evicted before its flow.
#[inline(always)]
pub fn renew(cx: &Context, flow: &Flow) -> bool {
    !flow.translates_replies() || acquire(cx, flow, false)
}

global!(
    /// Moves the flow's reverse entry, if it has one, to the map that keeps it or to the other.
    /// Fails if it was evicted, and another flow has taken the tuple since.
    pub fn refile(cx: &Context, flow: &Flow, is_kept: bool) -> bool {
        let entry = ReverseEntry::new(&cx.key, flow.opened_at);
        let reply = flow.reverse_key(&cx.key);
        reply.is_none_or(|reply| {
            (!is_kept || REVERSE.find(&reply).is_none_or(|old| old.key == cx.key))
                && REVERSE.refile(&reply, &entry, is_kept)
        })
    }
);

global!(
    /// Frees the reverse entry of a flow that ends, unless another flow has taken it since.
    pub fn give_up(cx: &Context, flow: &Flow) {
        if let Some(reply) = flow.reverse_key(&cx.key)
            && REVERSE
                .find(&reply)
                .is_some_and(|entry| entry.key == cx.key)
        {
            REVERSE.remove(&reply);
        }
    }
);

/// For a draft that has its reverse entry, and could not be filed. Returns whether that is because
/// another CPU has just opened the flow in this role. The entry stays if that record needs it.
#[inline(always)]
pub fn withdraw_draft(cx: &Context, role: Role) -> bool {
    let other = FLOWS.find(&cx.key).filter(|other| other.role == role);
    if other
        .as_ref()
        .is_none_or(|other| !other.is_delivered_like(&cx.draft))
    {
        give_up(cx, &cx.draft);
    }
    other.is_some()
}
