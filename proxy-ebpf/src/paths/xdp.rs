//! The fast path in XDP, for traffic that leaves the node again.
//!
//! It replays what TC has worked out for a flow, and under `--fast-path=all` for a next hop.
//! Whatever needs the FIB or netfilter goes on to TC, unchanged.

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use proxy_common::{
    counter::Counter,
    flow::{Direction, Flow, Role},
    hop::Passage,
    node::{DeviceRole, FastPath},
};

use crate::{
    actions::rewrite,
    bpf::{
        global::{global, scalar},
        maps::{count, role_of_device},
    },
    context::Context,
    fib,
    flows::{
        self, filter,
        hops::{self, Use},
    },
    observe,
    packet::{
        encap::{self, DsrHeader},
        frame::Frame as _,
        headers::{Ethernet, Header as _},
        parse,
        xdp::Xdp,
    },
    paths::{fast, transit},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Replay {
    /// The packet is of no flow that has been looked for so far.
    Unknown,
    None,
    Translated,
    Encapsulated,
}

scalar!(Replay, |replay| replay as u32, |wire| match wire {
    0 => Self::Unknown,
    2 => Self::Translated,
    3 => Self::Encapsulated,
    _ => Self::None,
});

/// Returns the verdict. As an `Option`, the compiler would store a register that was never set.
#[inline(always)]
pub fn replay(frame: Xdp, cx: &mut Context) -> u32 {
    if read(frame, cx).is_none() {
        return XDP_PASS;
    }
    let device = frame.device();
    let (has_records, opens) = (
        !cx.in_use.is_empty(),
        cx.settings.fast_path == FastPath::ALL,
    );
    // Most flows have a record under `all`, and an entry otherwise.
    let mut replay = Replay::Unknown;
    if has_records && opens {
        replay = by_record(cx, device);
    }
    if replay == Replay::Unknown {
        replay = by_entry(cx, device);
    }
    if replay == Replay::Unknown && has_records && (!opens || transit::open(cx, device)) {
        replay = by_record(cx, device);
    }
    let is_routed = !cx.hop.passage.contains(Passage::BRIDGED);
    let changed = match replay {
        Replay::Unknown | Replay::None => return XDP_PASS,
        Replay::Encapsulated => encapsulate(frame, cx).map(|()| count(Counter::Relayed)),
        Replay::Translated => rewrite::tcp_or_udp(frame, &cx.packet.ip, &cx.translated, is_routed),
    };
    let addressed =
        changed.and_then(|()| frame.with(0, |link: &mut Ethernet| link.set_macs(cx.hop.macs)));
    if addressed.is_some() {
        observe::served(cx, Counter::ShortcutXdp);
        frame.send(cx.hop.to)
    } else {
        observe::stopped(cx, Counter::RewriteFailed);
        XDP_DROP
    }
}

/// A call of its own, to keep its stack from the others.
#[inline(never)]
fn read(frame: Xdp, cx: &mut Context) -> Option<()> {
    cx.prepare()?;
    let ethertype = frame.with(0, |link: &mut Ethernet| {
        cx.received_by = link.destination;
        link.ethertype
    })?;
    let packet = &mut cx.packet;
    packet.set_tuple(parse::usual_tuple(frame, ethertype, Ethernet::LENGTH)?);
    parse::usual(frame, ethertype, Ethernet::LENGTH, packet)
}

#[inline(always)]
fn by_entry(cx: &mut Context, device: u32) -> Replay {
    let Some(entry) = filter::find_entry(&cx.packet.tuple) else {
        return Replay::Unknown;
    };
    let is_replayed = cx.settings.has_fast_path()
        && fast::replay(cx, entry, device)
        && (cx.hop.to == device
            || role_of_device(cx.hop.to).contains(DeviceRole::TAKES_XDP_FRAMES))
        && !entry.is_probe_due(cx.packet.tuple.protocol, cx.now);
    if !is_replayed {
        return Replay::None;
    }
    fast::observe(cx, entry);
    Replay::Translated
}

global!(
    fn by_record(cx: &mut Context, device: u32) -> Replay {
        cx.key = cx.packet.tuple;
        let (flow, direction) = match flows::find(cx) {
            Some(flow) => (flow, Direction::Forward),
            None => match flows::find_answered(cx) {
                Some(flow) => (flow, Direction::Reply),
                None => return Replay::Unknown,
            },
        };
        if !flow.is_unknown_to_conntrack() {
            return Replay::Unknown;
        }
        // TC decides whether a SYN still belongs to this record.
        let is_repeated_syn = cx.packet.segment.opens() && flow.leg(direction).packets != 0;
        if is_repeated_syn
            || flow.is_due_to_ask(&cx.key, cx.now, cx.settings.fast_path)
            || !flow.leg(direction).is_fresh(cx.now, &cx.settings) && !renew(cx, flow, direction)
        {
            return Replay::None;
        }
        cx.hop = flow.leg(direction).hop;
        if cx.hop.is_ready == 0 && !recall_hop(cx, flow, direction, device)
            || !transit::can_be_sent(cx, device)
        {
            return Replay::None;
        }
        let before = flow.phase(cx.key.protocol);
        flow.observe(direction, &cx.packet.segment, cx.now);
        flows::report(cx, flow, before);
        let replay = describe(cx, flow, direction);
        if flow.is_unsettled(cx.key.protocol) {
            flows::settle(cx, flow);
        }
        replay
    }
);

/// Returns whether the record stands.
#[inline(always)]
fn renew(cx: &Context, flow: &mut Flow, direction: Direction) -> bool {
    match direction {
        Direction::Forward => flows::stands_for_client(cx, flow),
        Direction::Reply => flows::stands_for_backend(cx, flow),
    }
}

global!(
    /// Makes the hop that TC has found for another flow the context's, and this flow's.
    fn recall_hop(cx: &mut Context, flow: &mut Flow, direction: Direction, device: u32) -> bool {
        let is_relayed = flow.role == Role::RELAYED;
        // TC checks that a client is behind the device that its packets come in by.
        if !flow.is_masqueraded(&cx.key) || direction == Direction::Forward && cx.hop.from != device
        {
            return false;
        }
        cx.translated.destination = match direction {
            Direction::Forward if is_relayed => flow.source,
            Direction::Forward => flow.backend,
            Direction::Reply => cx.key.source,
        };
        let is_known = hops::recall(
            cx,
            device,
            if is_relayed { Use::Relay } else { Use::Packets },
        );
        if is_known {
            if is_relayed {
                flow.set_relay_source(cx.translated.source);
            }
            fib::publish(&cx.hop, &mut flow.leg(direction).hop);
        }
        is_known
    }
);

#[inline(always)]
fn describe(cx: &mut Context, flow: &Flow, direction: Direction) -> Replay {
    cx.service = flow.service;
    let replay = if flow.role == Role::RELAYED {
        (cx.translated, cx.dsr) = (encap::tuple(flow), DsrHeader::of(flow));
        Replay::Encapsulated
    } else {
        cx.translated = flow.translated(&cx.key, direction);
        Replay::Translated
    };
    if flows::is_intact(cx, flow) {
        replay
    } else {
        Replay::None
    }
}

/// A call of its own, to keep its stack from the others.
#[inline(never)]
fn encapsulate(frame: Xdp, cx: &Context) -> Option<()> {
    let ip = &cx.packet.ip;
    frame.grow_front(encap::length(ip))?;
    frame.with(0, |link: &mut Ethernet| {
        link.ethertype = if ip.is_v4 {
            Ethernet::IPV4
        } else {
            Ethernet::IPV6
        };
    })?;
    encap::write(frame, ip, &cx.translated, || cx.dsr)
}
