//! The flows that the programs open by themselves: by a [verdict](super::reuse), or under
//! `--fast-path=all` with none.
//!
//! Netfilter sees nothing of such a flow until the agent writes it into conntrack. Whenever there
//! is a doubt about a first packet, it takes the kernel path.

use proxy_common::{
    balance::Algorithm,
    counter::Counter,
    flow::{Direction, Flow, Role},
    hop::Passage,
    net::{Address, Protocol},
    node::{AddressRole, DeviceRole, FastPath, LOOPBACK},
    request::Ask,
    service::{ClientPolicy, EndpointState, Service, ServiceId},
};

use crate::{
    actions::exit::Exit,
    bpf::{
        global::global,
        maps::{DEVICES, Find as _, SURVEYED, ask_agent, count, role_of_device},
    },
    context::Context,
    fib::{self, routed_as},
    flows::{
        self, filter, fragments,
        hops::{self, Use},
        reverse, young,
    },
    lb::balance,
    observe,
    packet::{parse::Kind, skb::Skb},
};

/// After so many taken ports, netfilter is left to find one.
const PORT_ATTEMPTS: u32 = 8;

/// Whether the programs can stand in for the table, for a frontend whose address has `role`.
#[inline(always)]
pub fn can_serve(service: &Service, role: AddressRole) -> bool {
    // The table alone knows a client's affinity, and whose turn it is.
    service.affinity == 0
        && service.algorithm != Algorithm::ROUND_ROBIN
        // Only netfilter knows whether a NOTRACK rule leaves it to a local cache.
        && !role.contains(AddressRole::CLUSTER_IP | AddressRole::LOCAL)
}

/// For the context's packet and key.
#[inline(always)]
pub fn may_open(cx: &Context) -> bool {
    let settings = &cx.settings;
    settings.has_fast_path()
        && settings.lease.is_held(cx.now)
        && settings.is_frozen == 0
        && cx.packet.is_plain()
        && cx.key.protocol != Protocol::SCTP
        && !filter::may_be_taken(&cx.key)
}

global!(
    /// Opens a flow with the context's key and choice, by the FIB. Returns whether it has a record.
    pub fn open(skb: Skb, cx: &mut Context) -> bool {
        if !may_open(cx) {
            return false;
        }
        flows::draft_as_chosen(cx, Role::OWNED);
        // A pod that is its own backend would take the packet for one of its own.
        let masquerades = cx.choice.policy.contains(ClientPolicy::MASQUERADE)
            || cx.draft.backend == cx.key.source;
        is_fit(cx, masquerades)
            && find_first_hop(skb, cx)
            && if masquerades {
                take_source(cx) && take_port(cx) && file(cx)
            } else {
                file_young(cx)
            }
    }
);

/// Files the draft, which has its reverse entry. Returns whether the flow has a record now.
#[inline(always)]
pub fn file(cx: &Context) -> bool {
    report(cx, flows::file(cx)) || reverse::withdraw_draft(cx, Role::OWNED)
}

/// The same for a draft that keeps its source.
#[inline(always)]
pub fn file_young(cx: &mut Context) -> bool {
    cx.translated = cx.draft.delivered(&cx.key);
    let is_filed = !filter::may_be_taken(&cx.translated) && flows::file_young(cx);
    // Another CPU may have just opened the same flow.
    report(cx, is_filed) || young::find(&cx.key).is_some()
}

/// Counts and traces the draft of a flow that has skipped netfilter, if it `is_filed`.
#[inline(always)]
pub fn report(cx: &Context, is_filed: bool) -> bool {
    if is_filed && cx.draft.service != ServiceId::NONE {
        count(Counter::FlowsOpened);
        observe::opened(cx);
    }
    is_filed
}

global!(
    pub fn is_fit(cx: &Context, masquerades: bool) -> bool {
        let state = balance::state_of(cx.choice.service, &cx.choice.backend);
        // The entries that led here may have been deleted meanwhile, and their memory reused.
        state.is_eligible(cx.choice.policy)
            && balance::frontend(&cx.key.to()).is_some_and(|it| it.service == cx.choice.service)
            && if masquerades {
                // Netfilter keeps a privileged port privileged.
                cx.key.source_port >= cx.settings.source_ports.first
            } else {
                // Any other flow may need the CNI's masquerade.
                state.contains(EndpointState::ON_POD_NETWORK)
            }
    }
);

global!(
    /// Gives the draft its hop, if nothing on its way needs the stack.
    fn find_first_hop(skb: Skb, cx: &mut Context) -> bool {
        let from = skb.device();
        cx.translated = cx.key.reversed();
        if !fib::find_hop(skb, cx, LOOPBACK) || cx.hop.to != routed_as(from) {
            return false;
        }
        let mtu_of_replies = cx.hop.mtu;
        cx.translated = cx.draft.delivered(&cx.key);
        if !fib::find_hop(skb, cx, from) {
            return false;
        }
        cx.draft.forward.hop = cx.hop;
        let (hop, guards) = (&cx.hop, DeviceRole::GUARDED_IN | DeviceRole::GUARDED_OUT);
        let is_plain = |device: u32| {
            SURVEYED.find(&device).is_some() && !role_of_device(device).intersects(guards)
        };
        cx.mtu_of_replies = mtu_of_replies;
        cx.packet.fits(hop)
            // Later packets would overtake those that wait for the pod's link address.
            && (hop.is_ready != 0 || !hop.passage.contains(Passage::TO_PEER))
            && is_plain(from)
            && is_plain(hop.to)
            // The programs cannot fragment.
            && (cx.key.protocol != Protocol::UDP || hop.mtu == mtu_of_replies)
            // Once conntrack had the flow, such a bridge would take its replies past it.
            && !(hop.to != from
                && hop.to == routed_as(from)
                && cx.settings.unfiltered_bridges.carry(&cx.key.source))
    }
);

global!(
    /// Gives the draft the node's address as its source.
    fn take_source(cx: &mut Context) -> bool {
        let device = DEVICES
            .find(&cx.hop.to)
            .filter(|it| !it.role.contains(DeviceRole::MANY_SOURCES));
        let Some(device) = device else { return false };
        cx.draft.source = *device.source_for(&cx.key.source);
        if cx.draft.source == Address::default() {
            return false;
        }
        if cx.draft.backend != cx.key.source {
            cx.translated.source = cx.draft.source;
            let is_even = cx.hop.mtu == cx.mtu_of_replies;
            hops::remember(
                cx,
                if is_even {
                    Use::Flows
                } else {
                    Use::Connections
                },
            );
        }
        true
    }
);

/// Finds a free source port for a masqueraded draft, and files its reverse entry.
#[inline(always)]
pub fn take_port(cx: &mut Context) -> bool {
    (0..PORT_ATTEMPTS).any(|attempt| try_port(cx, attempt))
}

global!(
    fn try_port(cx: &mut Context, attempt: u32) -> bool {
        cx.draft.source_port = cx.draft.candidate_port(attempt, cx.settings.source_ports);
        cx.translated = cx.draft.delivered(&cx.key);
        !filter::may_be_taken(&cx.translated) && reverse::acquire(cx, &cx.draft, false)
    }
);

global!(
    /// Sends a packet of an owned flow on, in either direction.
    pub fn forward(skb: Skb, cx: &mut Context, flow: &mut Flow, direction: Direction) -> Exit {
        if cx.follows_orphans {
            if fragments::hand_to_agent(skb, cx).is_some() {
                return Exit::Spent;
            }
            // Conntrack can reassemble the next one.
            ask_agent(Ask::EXPORT, &cx.key);
            return Exit::Stop(Counter::FragmentOutOfOrder);
        }
        let mut exit = Exit::Hop;
        cx.translated = flow.translated(&cx.key, direction);
        cx.hop = flow.leg(direction).hop;
        if !cx.hop.is_ready_from(skb.device()) {
            if is_from_another_pod(skb, cx) {
                ask_agent(Ask::EXPORT, &cx.key);
                return Exit::Onward;
            }
            if !find_hop(skb, cx, flow, direction) {
                return Exit::Stop(Counter::NoRoute);
            }
            // The other end of a veth needs no probing.
            if cx.hop.is_ready == 0 || !cx.hop.passage.contains(Passage::TO_PEER) {
                exit = Exit::Neighbour;
            }
        }
        if !flows::is_intact(cx, flow) {
            return Exit::Stop(Counter::LostRace);
        }
        if !cx.packet.fits(&cx.hop) {
            // The kernel can fragment the next one, or say that it has expired.
            ask_agent(Ask::EXPORT, &cx.key);
            let has_expired = cx.packet.ip.hop_limit <= 1;
            return Exit::Stop(if has_expired {
                Counter::NoRoute
            } else {
                Counter::TooBig
            });
        }
        if flow.is_due_to_ask(&cx.key, cx.now, cx.settings.fast_path) {
            flow.has_asked = 1;
            ask_agent(Ask::EXPORT, &cx.key);
        }
        flows::track(cx, flow, direction);
        if cx.packet.kind == Kind::Error {
            observe::error(skb, cx);
        }
        exit
    }
);

/// A verdict is for the devices that earned it. Another pod's packet must face the firewall itself.
#[inline(always)]
fn is_from_another_pod(skb: Skb, cx: &Context) -> bool {
    cx.settings.fast_path == FastPath::POLICY
        && cx.packet.kind == Kind::Transport
        && cx.hop.from != 0
        && cx.hop.from != skb.device()
        && role_of_device(skb.device()).contains(DeviceRole::HAS_PEER)
}

global!(
    /// Sets the context's hop, and makes it the flow's.
    fn find_hop(skb: Skb, cx: &mut Context, flow: &mut Flow, direction: Direction) -> bool {
        // A client's packet must come by the route back to it. An error may come from anywhere.
        let is_own = cx.packet.kind == Kind::Transport;
        // With a verdict, it has been checked to be no other pod's.
        if direction == Direction::Forward
            && cx.hop.from != skb.device()
            && cx.settings.fast_path != FastPath::POLICY
        {
            cx.translated = cx.key.reversed();
            if is_own && !fib::leaves_by(skb, cx, routed_as(skb.device())) {
                ask_agent(Ask::EXPORT, &cx.key);
                return false;
            }
        }
        // Routing comes before the source is translated.
        cx.translated = flow.translated(&cx.key, direction);
        cx.translated.source = cx.packet.tuple.source;
        let is_found = fib::find_hop(skb, cx, skb.device());
        if is_found && is_own {
            cx.hop.mark = flow.leg(direction).hop.mark;
            fib::publish(&cx.hop, &mut flow.leg(direction).hop);
            if flow.is_masqueraded(&cx.key) {
                hops::remember(cx, Use::Packets);
            }
        }
        cx.translated = flow.translated(&cx.key, direction);
        is_found
    }
);
