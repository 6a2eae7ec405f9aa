//! The fast path at ingress: repeats what netfilter was just seen to do with a flow.
//!
//! Packets are sampled at random, so long flows soon get an entry and short ones cost next to
//! nothing. The egress program fills the entry in, and the agent promotes it.

use core::{hint::black_box, mem};

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use proxy_common::{
    checksum::Sum,
    counter::Counter,
    fast::{FastEntry, Standing},
    hint,
    hop::Passage,
    net::{L4Addr, Protocol, Tuple},
    node::{AddressRole, FastPath, RELAY_PORT},
    request::Ask,
    segment::Control,
};

use crate::{
    actions::exit::Exit,
    bpf::{
        self,
        global::global,
        maps::{FAST, Find as _, TARGETS, ask_agent, role_of, value},
    },
    context::Context,
    flows::{filter, non_service},
    lb::balance,
    packet::{
        frame::{Change, Frame as _},
        headers::{Be32, TCP_CHECKSUM_AT, TCP_SEQUENCE_AT, same_mac},
        parse::Kind,
        skb::Skb,
        tag::Tag,
    },
};

/// One in so many packets without an entry is looked at.
const SAMPLING: u32 = 16;
const SEEN_BITS: u32 = 16;

/// Part of the digest of each tuple that was lately looked at.
#[btf_map(name = "seen")]
static SEEN: Array<[u16; 1 << SEEN_BITS], 1> = Array::new();

/// Whether the packet may skip netfilter by this entry. If so, the context says how.
#[inline(always)]
pub fn replay(cx: &mut Context, entry: &FastEntry, device: u32) -> bool {
    cx.translated = entry.translated;
    cx.hop = entry.hop;
    cx.service = entry.service;
    let packet = &cx.packet;
    entry.standing == Standing::PROMOTED
        && entry.is_current(packet.tuple.protocol, cx.now, &cx.settings)
        && cx.hop.is_ready_from(device)
        && same_mac(cx.received_by, entry.received_by)
        && packet.is_ordinary()
        && packet.fits(&cx.hop)
        && bpf::read_last(&entry.check) == packet.tuple.digest()
}

#[inline(always)]
pub fn observe(cx: &Context, entry: &mut FastEntry) {
    entry.observe(&cx.packet.segment, cx.packet.payload_length(), cx.now);
}

/// For a packet that has an entry. Returns [`Exit::Onward`] if it must take the kernel path.
#[inline(always)]
pub fn take(skb: Skb, cx: &mut Context, entry: &mut FastEntry) -> Exit {
    if !replay(cx, entry, skb.device()) {
        return watch(skb, cx, entry);
    }
    if entry.is_queued != 0 && cx.hop.passage.contains(Passage::TO_PEER) && !has_drained(cx, entry)
    {
        cx.hop.passage.remove(Passage::TO_PEER);
    }
    observe(cx, entry);
    if entry.is_probe_due(cx.packet.tuple.protocol, cx.now) {
        entry.moved_at = cx.now;
        if probe(skb, cx, entry.probe_sequence()).is_none() {
            return Exit::Stop(Counter::RewriteFailed);
        }
    }
    Exit::Hop
}

global!(
    /// Handing a packet straight to a pod jumps the queue that its veth would put it in.
    fn has_drained(cx: &Context, entry: &mut FastEntry) -> bool {
        let twin = FAST.find(&cx.translated.reversed());
        let has_drained =
            twin.is_some_and(|twin| entry.has_drained(twin, cx.packet.tuple.protocol, cx.now));
        entry.is_queued = (!has_drained).into();
        has_drained
    }
);

global!(
    /// Shows netfilter a copy of the segment that has another sequence number.
    fn probe(skb: Skb, cx: &Context, sequence: u32) -> Option<()> {
        let tcp = cx.packet.ip.payload_offset;
        let renumber = |sequence: u32| {
            let words = bytemuck::cast(Be32::new(sequence));
            let message = skb.with(tcp + TCP_SEQUENCE_AT, |field| {
                Sum::replace::<2>(field, words)
            })?;
            skb.update_checksum(
                tcp + TCP_CHECKSUM_AT,
                Change {
                    message,
                    ..Change::default()
                },
                false,
            )
        };
        renumber(sequence)?;
        skb.receive_copy(Tag::PROBE);
        renumber(cx.packet.segment.sequence)
    }
);

global!(
    /// For a packet that has an entry, and takes the kernel path.
    fn watch(skb: Skb, cx: &mut Context, entry: &mut FastEntry) -> Exit {
        if entry.standing == Standing::BARRED && is_the_hosts(cx, entry) {
            non_service::add(cx);
        }
        let (packet, now) = (&cx.packet, cx.now);
        let (protocol, control) = (packet.tuple.protocol, packet.segment.control);
        if protocol == Protocol::UDP && entry.is_barred(now) {
            entry.seen_at = now;
            return Exit::Onward;
        }
        let twin_key = entry.twin_key();
        let mut twin = FAST.find_mut(&twin_key);
        if control.intersects(Control::SYN | Control::FIN | Control::RST) {
            // Conntrack would believe it, and soon forget a connection that lives on.
            if control.contains(Control::RST)
                && entry.is_liberal != 0
                && twin.is_some_and(|twin| !entry.could_be_reset_at(packet.segment.sequence, twin))
            {
                return Exit::Stop(Counter::StrayReset);
            }
            let _ = FAST.remove(&twin_key);
            let _ = FAST.remove(&packet.tuple);
            return Exit::Onward;
        }
        if packet.kind != Kind::Transport || !packet.is_plain() {
            return Exit::Onward;
        }
        observe(cx, entry);
        entry.is_queued = 1;
        // Conntrack may follow this segment, and must then be told again not to wait for the next.
        if protocol == Protocol::TCP && entry.standing == Standing::PROMOTED {
            entry.stand(Standing::WATCHED, now);
            if let Some(twin) = twin
                .as_mut()
                .filter(|twin| twin.standing == Standing::PROMOTED)
            {
                twin.stand(Standing::WATCHED, now);
            }
        }
        if entry.is_barred(now) {
            return Exit::Onward;
        }
        entry.demote_without_clearance(now, &cx.settings);
        let is_known = entry.is_current(protocol, now, &cx.settings)
            && !entry.is_probe_due(protocol, now)
            && entry.misses == 0
            && entry.hop.from == skb.device()
            && same_mac(cx.received_by, entry.received_by)
            && packet.wire_length <= entry.hop.mtu.into();
        if !is_known {
            entry.count_miss(now);
            cx.needs_ticket = true;
        } else if entry.is_due_to_ask(now)
            && twin.is_some_and(|twin| match protocol {
                // Conntrack would lose track of a connection of which it saw one direction only.
                Protocol::TCP => {
                    twin.standing != Standing::BARRED
                        && twin.is_current(protocol, now, &cx.settings)
                }
                _ => entry.may_be_answered(twin, now) || cx.settings.fast_path == FastPath::ALL,
            })
        {
            entry.stand(Standing::ASKED, now);
            ask_agent(Ask::PROMOTE, &packet.tuple);
        }
        Exit::Onward
    }
);

global!(
    /// For a packet that has an entry, and is about to ask netfilter.
    pub fn flag_answer(skb: Skb, cx: &Context) {
        let tuple = &cx.packet.tuple;
        if skb.priority() == 0
            && FAST
                .find(tuple)
                .is_some_and(|entry| entry.needs_the_client_first(tuple))
        {
            skb.set_priority(hint::ANSWER);
        }
    }
);

/// Whether the packets are a backend's replies to the host, which the programs can do nothing for.
#[inline(always)]
fn is_the_hosts(cx: &Context, entry: &FastEntry) -> bool {
    let tuple = &cx.packet.tuple;
    entry.hop.from == 0
        && cx.settings.fast_path != FastPath::ALL
        && cx.in_use.has_only_pods_flows()
        && role_of(&tuple.destination).contains(AddressRole::LOCAL)
        && balance::frontend(&tuple.to()).is_none()
}

/// For a packet that has neither an entry nor a record that the programs route it by.
#[inline(always)]
pub fn sample(cx: &mut Context) {
    if cx.roll().is_multiple_of(SAMPLING) && cx.packet.is_ordinary() {
        look_closer(cx);
    }
}

/// Few short flows are looked at twice, so they leave no entries behind.
#[inline(always)]
fn is_seen_again(tuple: &Tuple) -> bool {
    let [.., low, high, first, second] = black_box(tuple.digest()).to_le_bytes();
    let (place, mark) = (
        u16::from_le_bytes([first, second]),
        u16::from_le_bytes([low, high]),
    );
    let seen = value(SEEN.get_ptr_mut(0)).and_then(|seen| seen.get_mut(usize::from(place)));
    seen.is_some_and(|seen| mem::replace(seen, mark) == mark)
}

global!(
    fn look_closer(cx: &mut Context) {
        let tuple = &cx.packet.tuple;
        // Conntrack follows SCTP by chunks that the programs do not read.
        if tuple.protocol == Protocol::SCTP
            || tuple.destination_port == RELAY_PORT
            || !is_seen_again(tuple)
        {
            return;
        }
        if is_of_a_service(&tuple.to()) || TARGETS.find(&tuple.from()).is_some() {
            if cx.settings.has_fast_path() {
                cx.entry.reset(tuple, cx.now);
                filter::add_entry(tuple, &cx.entry);
            }
        } else if !role_of(&tuple.destination).contains(AddressRole::LOAD_BALANCER) {
            non_service::add(cx);
        }
    }
);

#[inline(always)]
fn is_of_a_service(end: &L4Addr) -> bool {
    TARGETS.find(end).is_some() || balance::frontend(end).is_some()
}
