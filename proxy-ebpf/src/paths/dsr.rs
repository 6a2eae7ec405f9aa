//! Direct server return: the first node encapsulates a client's packets for the backend's node.
//!
//! A flow's first packet passes netfilter on both nodes. On the first, the table picks the backend
//! and the firewall judges, and the egress program then undoes the translation. The backend's node
//! hands every packet to netfilter as the client sent it, with a hint that names the backend. Under
//! `--fast-path=all`, the first node's ingress program opens the flow by itself.
//!
//! The first node never sees the backend's side. So each DSR header carries the connection's state
//! as that node knows it. Where that is out of date, the backend's node sends a state update.

use proxy_common::{
    balance::Algorithm,
    counter::Counter,
    flow::{Direction, Flow, Mode, Phase, Role},
    hint,
    hop::Passage,
    node::{AddressRole, DeviceRole, FastPath, LOOPBACK},
    request::Ask,
    service::{BackendKey, ClientPolicy, EndpointState},
};

use crate::{
    actions::{exit::Exit, rewrite},
    bpf::{
        global::global,
        maps::{
            BACKEND_NODES, DEVICES, FLOWS, Find as _, NODES, SERVICES, ask_agent, role_of,
            role_of_device,
        },
        tiers,
    },
    context::Context,
    fib::{self, routed_as},
    flows::{
        self, fragments,
        hops::{self, Use},
        tickets::Ticket,
    },
    lb::balance,
    observe,
    packet::{
        encap::{self, DsrHeader},
        frame::Frame as _,
        headers::{Header as _, Udp},
        parse::Kind,
        skb::Skb,
        tag::Tag,
    },
    paths::owned,
};

const BAD: Exit = Exit::Stop(Counter::BadRelay);

global!(
    /// On the first node, at egress. With [`Exit::Onward`] the flow stays with NAT.
    pub fn begin(skb: Skb, cx: &mut Context, ticket: &Ticket) -> Exit {
        cx.key = ticket.tuple;
        if cx.packet.kind != Kind::Transport
            || !cx.packet.is_plain()
            || cx.packet.fingerprint() != ticket.fingerprint
        {
            return Exit::Onward;
        }
        let mut known = FLOWS.find(&cx.key);
        if let Some(other) = known
            .as_deref_mut()
            .filter(|flow| flow.role != Role::RELAYED)
        {
            flows::end(cx, other);
            known = None;
        }
        if known.is_none() {
            if !open_relayed(skb, cx, ticket.device) {
                // A connection from another node waits until it can be relayed. NAT would reset it.
                let may_wait = !cx.packet.can_open() && cx.settings.obstacles.is_empty();
                return if may_wait {
                    Exit::Stop(Counter::NoRoute)
                } else {
                    Exit::Onward
                };
            }
            known = FLOWS.find(&cx.key);
        }
        let Some(flow) = known else {
            return Exit::Stop(Counter::LostRace);
        };
        ask_agent(Ask::FORGET, &cx.key);
        (cx.translated, cx.service) = (cx.key, flow.service);
        if retuple(skb, cx).is_none() {
            return Exit::Stop(Counter::RewriteFailed);
        }
        relay(skb, cx, flow, ticket.device)
    }
);

/// For a SYN whose flow is relayed already. It faces the firewall like any other. The hint keeps
/// the table from picking another backend than the one that the next packets will go to.
#[inline(always)]
pub fn reopen(skb: Skb, cx: &mut Context, flow: &Flow) -> Exit {
    hint_at_backend_of(skb, cx, flow);
    cx.needs_ticket = true;
    Exit::Onward
}

global!(
    fn hint_at_backend_of(skb: Skb, cx: &Context, flow: &Flow) {
        skb.set_priority(hint::of_backend(&flow.backend(&cx.key)));
    }
);

/// Gives the packet the context's translated tuple, as if it had come so.
#[inline(always)]
fn retuple(skb: Skb, cx: &mut Context) -> Option<()> {
    rewrite::packet(skb, cx, false)?;
    cx.packet.tuple = cx.translated;
    (cx.packet.ip.source, cx.packet.ip.destination) =
        (cx.translated.source, cx.translated.destination);
    Some(())
}

global!(
    /// Files a record for the backend that netfilter has given the packet.
    fn open_relayed(skb: Skb, cx: &mut Context, from: u32) -> bool {
        cx.choice.backend = cx.packet.tuple.to();
        if !cx.settings.obstacles.is_empty() || cx.settings.is_frozen != 0 || !choose_as_named(cx) {
            return false;
        }
        let is_filed = draft_relayed(cx)
            && find_hop_of_draft(skb, cx, from)
            && (flows::file(cx) || file_evictable(cx));
        if is_filed {
            observe::opened(cx);
        }
        is_filed || FLOWS.find(&cx.key).is_some()
    }
);

global!(
    /// Begins the record of a flow to the context's choice. Fails unless that is on another node.
    pub fn draft_relayed(cx: &mut Context) -> bool {
        flows::draft_as_chosen(cx, Role::RELAYED);
        let draft = &mut cx.draft;
        let home = BACKEND_NODES.find(&BackendKey::new(
            draft.service,
            draft.backend,
            draft.backend_port,
        ));
        home.map(|node| draft.source = *node).is_some()
    }
);

global!(
    /// At ingress under `--fast-path=all`. Returns whether the flow has a record now.
    pub fn open_past_netfilter(skb: Skb, cx: &mut Context) -> bool {
        owned::may_open(cx)
            && draft_relayed(cx)
            && find_hop_of_draft(skb, cx, skb.device())
            && !cx.hop.passage.contains(Passage::GUARDED)
            && file_opened(cx)
    }
);

/// Files the draft of a relayed flow that has skipped netfilter.
#[inline(always)]
pub fn file_opened(cx: &mut Context) -> bool {
    let is_filed = !tiers::were_just_full() && flows::file(cx) || file_evictable(cx);
    owned::report(cx, is_filed)
}

global!(
    /// For a draft that has found no room. Maglev picks the same backend again if the record is
    /// lost, so under `--fast-path=all` a flood of new flows need not go on to fill conntrack.
    fn file_evictable(cx: &mut Context) -> bool {
        let service = SERVICES.find(&cx.service);
        cx.draft.mode.remove(Mode::KEPT);
        cx.settings.fast_path == FastPath::ALL
            && service.is_some_and(|it| it.algorithm == Algorithm::MAGLEV)
            && FLOWS.find(&cx.key).is_none()
            && flows::file(cx)
    }
);

global!(
    /// Completes a choice whose backend is given. Fails unless the context's key is for a frontend
    /// with direct server return.
    fn choose_as_named(cx: &mut Context) -> bool {
        let frontend = balance::frontend(&cx.key.to());
        let Some(frontend) = frontend.filter(|it| it.outside.contains(ClientPolicy::DIRECT_RETURN))
        else {
            return false;
        };
        (cx.service, cx.choice.service) = (frontend.service, frontend.service);
        let service = SERVICES.find(&cx.service);
        cx.choice.is_counted =
            service.is_some_and(|it| it.algorithm == Algorithm::LEAST_CONNECTIONS);
        true
    }
);

global!(
    /// On the first node, for a packet that came in by `from`.
    pub fn relay(skb: Skb, cx: &mut Context, flow: &mut Flow, from: u32) -> Exit {
        let exit = route(skb, cx, flow, from);
        if matches!(exit, Exit::Stop(_)) {
            return exit;
        }
        if cx.packet.wire_length > cx.hop.mtu.into() {
            return Exit::Stop(Counter::TooBig);
        }
        if cx.packet.kind == Kind::Transport {
            flows::observe_packet(cx, flow, Direction::Forward);
        }
        cx.dsr = DsrHeader::of(flow);
        if !flows::is_intact(cx, flow) {
            return Exit::Stop(Counter::LostRace);
        }
        flows::settle(cx, flow);
        exit
    }
);

global!(
    /// Sets the context's hop and outer tuple, toward the flow's other node.
    fn route(skb: Skb, cx: &mut Context, flow: &mut Flow, from: u32) -> Exit {
        cx.hop = flow.forward.hop;
        cx.translated = encap::tuple(flow);
        if cx.hop.is_ready_from(from) {
            return Exit::EncapsulatedByHop;
        }
        if let Err(reason) = find_hop(skb, cx, from) {
            return Exit::Stop(reason);
        }
        flow.set_relay_source(cx.translated.source);
        if cx.packet.kind == Kind::Transport {
            fib::publish(&cx.hop, &mut flow.forward.hop);
            hops::remember(cx, Use::Relay);
        }
        Exit::EncapsulatedToNeighbour
    }
);

#[inline(always)]
fn find_hop_of_draft(skb: Skb, cx: &mut Context, from: u32) -> bool {
    cx.translated = encap::tuple(&cx.draft);
    find_hop(skb, cx, from).is_ok()
}

global!(
    /// Gives the context's translated tuple its source, and sets the hop, whose MTU is what is left
    /// for the client's packet.
    fn find_hop(skb: Skb, cx: &mut Context, from: u32) -> Result<(), Counter> {
        cx.translated.source = cx.key.source.unspecified();
        if !fib::find_hop(skb, cx, LOOPBACK) {
            return Err(Counter::NoRoute);
        }
        // The other node would not trust any other address.
        cx.translated.source = *DEVICES
            .find(&cx.hop.to)
            .map(|device| device.source_for(&cx.key.source))
            .filter(|source| NODES.find(source).is_some())
            .ok_or(Counter::NoSourceAddress)?;
        cx.hop.mtu = cx.hop.mtu.saturating_sub(encap::length(&cx.packet.ip));
        cx.hop.from = from;
        if role_of_device(from).contains(DeviceRole::GUARDED_IN) {
            cx.hop.passage.insert(Passage::GUARDED);
        }
        Ok(())
    }
);

global!(
    /// With `Ok`, the context's packet is the client's now, or no node had encapsulated it.
    pub fn receive(skb: Skb, cx: &mut Context) -> Result<(), Exit> {
        let outer = &cx.packet.ip;
        let (start, length) = (outer.offset, encap::length(outer));
        let header_at = outer.payload_offset + Udp::LENGTH;
        if NODES.find(&outer.source).is_none()
            || !role_of(&outer.destination).contains(AddressRole::LOCAL)
        {
            return Ok(());
        }
        let header = skb
            .pull(header_at + DsrHeader::LENGTH)
            .and_then(|()| skb.with(header_at, |header: &mut DsrHeader| cx.dsr = *header));
        // The sender's table stops a pod's datagram that begins like the header. It cannot see into
        // a batch that is yet to be segmented, but Linux sends no such batch without checksums.
        let checksum = skb.with(header_at - Udp::LENGTH, |udp: &mut Udp| udp.checksum);
        if header.is_none() || checksum != Some(0) || !cx.dsr.is_valid() {
            return Ok(());
        }
        // A pod can put a node's address on a packet, but not send it from that node's side.
        cx.translated = cx.packet.tuple.reversed();
        if !fib::leaves_by(skb, cx, routed_as(skb.device())) {
            return Err(BAD);
        }
        skb.decapsulate(length)
            .ok_or(Exit::Stop(Counter::RewriteFailed))?;
        fragments::read(skb, cx, start).ok_or(BAD)?;
        if cx.packet.kind == Kind::Portless {
            return Err(BAD);
        }
        cx.key = cx.packet.tuple;
        if cx.dsr.is_update != 0 {
            take_state_update(cx);
            return Err(Exit::Spent);
        }
        cx.was_encapsulated = true;
        accept(skb, cx)
    }
);

global!(
    /// On the backend's node. The context's translated tuple leads back to the first node.
    fn accept(skb: Skb, cx: &mut Context) -> Result<(), Exit> {
        cx.choice.backend = cx.dsr.backend(cx.key.protocol);
        // A flow that is here already goes on, whatever has become of its Service. But where the
        // first node has picked another backend for a packet that opens a flow, its choice stands.
        let mut known = FLOWS.find(&cx.key);
        let goes_on = known.as_deref_mut().is_some_and(|flow| {
            flow.role == Role::DECAPSULATED
                && !(cx.packet.can_open() && flow.backend(&cx.key) != cx.choice.backend)
                && flows::stands_for_client(cx, flow)
        });
        if !goes_on {
            open_unwrapped(cx).then_some(()).ok_or(BAD)?;
            known = FLOWS.find(&cx.key);
        }
        skb.set_priority(hint::of_backend(&cx.choice.backend));
        let Some(flow) = known.filter(|_| cx.packet.kind == Kind::Transport) else {
            return Ok(());
        };
        if flow.source != cx.translated.destination {
            flow.source = cx.translated.destination;
            flow.forward.hop.is_ready = 0;
        }
        flows::observe_packet(cx, flow, Direction::Forward);
        // If a state update is lost, the next packet brings another.
        let as_sender_thinks = Phase::of(cx.dsr.sent, cx.key.protocol);
        let is_small =
            !cx.packet.segment.opens() && skb.segment_size() == 0 && cx.packet.is_plain();
        if is_small && flow.phase(cx.key.protocol) != as_sender_thinks {
            skb.receive_copy(Tag::STATE_UPDATE);
        }
        flows::settle(cx, flow);
        Ok(())
    }
);

global!(
    /// Fails unless the header names a backend on this node.
    fn open_unwrapped(cx: &mut Context) -> bool {
        if !choose_as_named(cx)
            || !balance::state_of(cx.service, &cx.choice.backend)
                .contains(EndpointState::ON_THIS_NODE)
        {
            return false;
        }
        if cx.packet.kind != Kind::Transport {
            return true;
        }
        if let Some(other) = FLOWS.find(&cx.key) {
            flows::end(cx, other);
        }
        flows::draft_as_chosen(cx, Role::DECAPSULATED);
        if !cx.packet.can_open() {
            cx.draft.set_sent(cx.dsr.sent);
        }
        // Conntrack has the flow, so with no room only its state updates are at stake.
        if !flows::file(cx) {
            cx.draft.mode.remove(Mode::KEPT);
            flows::file(cx);
        }
        true
    }
);

global!(
    /// For a copy of one of an unwrapped flow's packets, of either direction.
    pub fn send_state_update(skb: Skb, cx: &mut Context) -> Exit {
        cx.key = cx.packet.tuple;
        let flow = FLOWS.find(&cx.key).or_else(|| {
            cx.key = cx.packet.tuple.reversed();
            FLOWS.find(&cx.key)
        });
        let Some(flow) = flow.filter(|flow| flow.role == Role::DECAPSULATED) else {
            return Exit::Spent;
        };
        cx.translated = cx.key;
        if retuple(skb, cx).is_none() {
            return Exit::Spent;
        }
        cx.dsr = DsrHeader::of(flow);
        route(skb, cx, flow, skb.device())
    }
);

global!(
    fn take_state_update(cx: &mut Context) {
        if let Some(flow) = FLOWS
            .find(&cx.key)
            .filter(|flow| flow.role == Role::RELAYED)
        {
            let before = flow.phase(cx.key.protocol);
            flow.set_sent(cx.dsr.sent);
            flows::report(cx, flow, before);
            flows::settle(cx, flow);
        }
    }
);
