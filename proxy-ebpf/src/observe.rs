//! Counts, traces and logs what the programs do.

mod debug;
mod watch;

use proxy_common::{counter::Counter, flow::Flow, observe::EventKind, service::ServiceId};

pub use self::watch::error;
use crate::{bpf::maps::count, context::Context};

/// For a packet that is dropped or refused.
#[inline(always)]
pub fn stopped(cx: &Context, reason: Counter) {
    count(reason);
    debug::stopped(cx, reason);
    watch::stopped(cx, reason);
}

/// For a packet that skips netfilter.
#[inline(always)]
pub fn served(cx: &Context, how: Counter) {
    count(how);
    watch::packet(cx);
}

/// For the context's draft, once it is filed.
#[inline(always)]
pub fn opened(cx: &Context) {
    debug::opened(cx);
    watch::flow(cx, &cx.draft, EventKind::OPENED);
}

/// For the flow with the context's key. Conntrack tells of those that it has.
#[inline(always)]
pub fn flow(cx: &Context, flow: &Flow, what: EventKind) {
    if flow.service != ServiceId::NONE && flow.is_unknown_to_conntrack() {
        watch::flow(cx, flow, what);
    }
}
