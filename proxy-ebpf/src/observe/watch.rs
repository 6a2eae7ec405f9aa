//! Reports to `sluice trace` and `sluice top`, while they listen.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{
    counter::Counter,
    flow::{Flow, Role},
    net::L4Addr,
    observe::{Event, EventKind, Lease, ServiceStats},
    service::ServiceId,
};

use crate::{
    bpf::{
        global::{global, scalar},
        maps::{EVENTS, LISTENERS, SERVICE_STATS, fetch_add, value},
    },
    context::Context,
    packet::{frame::Frame as _, headers::Icmp, skb::Skb},
};

scalar!(
    EventKind,
    |what| bytemuck::cast::<_, u16>(what).into(),
    |wire| bytemuck::cast((wire & 0xffff) as u16)
);

#[inline(always)]
fn listens(cx: &Context, listener: u32) -> bool {
    LISTENERS
        .get(listener)
        .is_some_and(|lease| lease.is_held(cx.now))
}

#[inline(always)]
pub fn packet(cx: &Context) {
    if listens(cx, Lease::TOP) {
        add_to_stats(cx, cx.service, EventKind::ANSWERED);
    }
}

/// For the flow with the context's key.
#[inline(always)]
pub fn flow(cx: &Context, flow: &Flow, what: EventKind) {
    // The first packet of any other flow passes netfilter, and is counted there.
    if what == EventKind::OPENED && flow.role == Role::OWNED && listens(cx, Lease::TOP) {
        add_to_stats(cx, flow.service, what);
    }
    if listens(cx, Lease::TRACE) {
        trace_flow(cx, flow, what);
    }
}

#[inline(always)]
pub fn stopped(cx: &Context, reason: Counter) {
    if listens(cx, Lease::TOP) || listens(cx, Lease::TRACE) {
        trace_stopped(cx, reason);
    }
}

global!(
    /// What is neither a new flow nor a drop is a packet that was served.
    fn add_to_stats(cx: &Context, service: ServiceId, what: EventKind) {
        if service == ServiceId::NONE {
            return;
        }
        let found = SERVICE_STATS.get_ptr_mut(service).or_else(|| {
            let _ = SERVICE_STATS.insert(service, ServiceStats::default(), BPF_NOEXIST.into());
            SERVICE_STATS.get_ptr_mut(service)
        });
        let Some(stats) = value(found) else { return };
        match what {
            EventKind::OPENED => _ = fetch_add(&mut stats.flows, 1),
            EventKind::STOPPED => _ = fetch_add(&mut stats.drops, 1),
            _ => {
                fetch_add(&mut stats.packets, 1);
                fetch_add(&mut stats.bytes, u64::from(cx.packet.ip.length));
            }
        }
    }
);

global!(
    fn trace_flow(cx: &Context, flow: &Flow, what: EventKind) {
        if flow.service != ServiceId::NONE {
            emit(&Event {
                tuple: cx.key,
                backend: flow.backend(&cx.key),
                service: flow.service,
                what,
                reason: 0,
            });
        }
    }
);

global!(
    fn trace_stopped(cx: &Context, reason: Counter) {
        let service = cx.service;
        if listens(cx, Lease::TOP) {
            add_to_stats(cx, service, EventKind::STOPPED);
        }
        if listens(cx, Lease::TRACE) {
            emit(&Event {
                tuple: cx.packet.tuple,
                backend: L4Addr::default(),
                service,
                what: EventKind::STOPPED,
                reason: reason as u16,
            });
        }
    }
);

global!(
    /// For an ICMP error that is about to be translated, which netfilter's log will not show.
    pub fn error(skb: Skb, cx: &Context) {
        let ip = &cx.packet.ip;
        let closed_port = if ip.is_v4 { (3, 3) } else { (1, 4) };
        if listens(cx, Lease::TRACE)
            && skb.with(ip.payload_offset, |it: &mut Icmp| (it.kind, it.code)) == Some(closed_port)
        {
            emit(&Event {
                tuple: cx.translated.reversed(),
                what: EventKind::CLOSED_PORT,
                ..Event::default()
            });
        }
    }
);

/// A listener that falls behind loses events, and the packet goes on.
#[inline(always)]
fn emit(event: &Event) {
    let _ = EVENTS.output(event, 0);
}
