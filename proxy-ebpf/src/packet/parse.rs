//! Reads a frame's headers into a [`Packet`]. A frame that cannot be parsed is passed on unchanged.

use bytemuck::cast_mut;
use proxy_common::{
    hop::NextHop,
    net::{Address, L4Addr, Protocol, Tuple},
    segment::{Control, Segment},
};

use crate::{
    bpf::global::{global, references},
    packet::{
        frame::{Frame, LAST_OFFSET},
        headers::{
            Be16, Chunk, Ethernet, Extension, Header as _, ICMP, ICMPV6, Icmp, Ipv4, Ipv6, Ports,
            Sctp, Tcp, Udp, join, v4_address, v6_address,
        },
        skb::Skb,
    },
};

const DSCP: u8 = 0xfc;
const MOST_EXTENSION_HEADERS: usize = 4;
/// Leaves room for one more header within reach.
const LAST_TRANSPORT_OFFSET: u16 = LAST_OFFSET - 128;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Has addresses but no ports, as a ping or a fragment that came before its first.
    Portless,
    /// TCP, UDP or SCTP, whole or a fragment of it.
    Transport,
    /// An ICMP error. Its tuple is the quoted packet's, reversed: that of the way it travels.
    Error,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Part {
    Whole,
    FirstFragment,
    LaterFragment,
}

/// An IP header, with its options or extension headers.
#[repr(C)]
pub struct Ip {
    pub source: Address,
    pub destination: Address,
    pub datagram_id: u32,
    pub length: u16,
    pub offset: u16,
    pub payload_offset: u16,
    pub protocol: Protocol,
    pub hop_limit: u8,
    /// DSCP, at its place in the header's byte.
    pub class: u8,
    pub part: Part,
    pub is_v4: bool,
}

impl Ip {
    pub fn header_length(&self) -> u16 {
        self.payload_offset - self.offset
    }

    pub fn payload_length(&self) -> u16 {
        self.length - self.header_length()
    }

    pub fn basic_header_length(&self) -> u16 {
        if self.is_v4 {
            Ipv4::LENGTH
        } else {
            Ipv6::LENGTH
        }
    }
}

#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    pub ip: Ip,
    /// Of an error.
    pub quoted: Ip,
    pub segment: Segment,
    /// What must fit an MTU: one segment's length, if the packet is yet to be cut up.
    pub wire_length: u32,
    pub transport_header_length: u16,
    pub kind: Kind,
}

references!(Packet);

impl Packet {
    /// Stores whole words, since those are what is loaded next.
    #[inline(always)]
    pub fn set_tuple(&mut self, tuple: Tuple) {
        let [.., rest]: &mut [u64; 5] = cast_mut(&mut self.tuple);
        *rest = u64::from(join([tuple.source_port, tuple.destination_port]))
            | u64::from(tuple.protocol.number) << 32;
        (self.tuple.source, self.tuple.destination) = (tuple.source, tuple.destination);
    }

    /// Whether a flow may start with this packet.
    pub fn can_open(&self) -> bool {
        self.kind == Kind::Transport
            && self.ip.part != Part::LaterFragment
            && (self.tuple.protocol == Protocol::UDP || self.segment.opens())
    }

    /// Whether a router would forward it by `hop` as it is.
    pub fn fits(&self, hop: &NextHop) -> bool {
        self.ip.hop_limit > 1 && self.wire_length <= hop.mtu.into()
    }

    /// Changes with what netfilter can alter but for the tuple: the class, or by a SYN proxy or a
    /// protocol's helper, the length and TCP's numbers.
    pub fn fingerprint(&self) -> u32 {
        let Segment {
            sequence,
            acknowledgment,
            ..
        } = self.segment;
        sequence
            ^ acknowledgment.rotate_left(16)
            ^ u32::from(self.ip.class)
            ^ u32::from(self.ip.length) << 8
    }

    pub fn payload_length(&self) -> u16 {
        self.ip
            .payload_length()
            .saturating_sub(self.transport_header_length)
    }

    /// Whether it is a plain one that neither opens nor ends a connection.
    pub fn is_ordinary(&self) -> bool {
        let telling = Control::SYN | Control::FIN | Control::RST;
        self.kind == Kind::Transport && self.is_plain() && !self.segment.control.intersects(telling)
    }

    /// Whether it has nothing that a router would have to look into.
    pub fn is_plain(&self) -> bool {
        self.ip.part == Part::Whole && self.ip.header_length() == self.ip.basic_header_length()
    }
}

/// The tuple of whole TCP or UDP with no IP options, whose headers all lie at fixed offsets. That
/// is all that has to be read of most packets that are no Service's.
#[inline(always)]
pub fn usual_tuple<F: Frame>(frame: F, ethertype: Be16, offset: u16) -> Option<Tuple> {
    const IS_A_FRAGMENT: Be16 = Be16::new(0x3fff);
    let (source, destination, protocol, ports) = if ethertype == Ethernet::IPV4 {
        let ports = frame.with(offset + Ipv4::LENGTH, |ports: &mut Ports| *ports)?;
        frame.with(offset, |ip: &mut Ipv4| {
            let is_usual = ip.version_and_words == 0x45 && ip.fragment.0 & IS_A_FRAGMENT.0 == 0;
            let [source, destination] = [ip.source, ip.destination].map(v4_address);
            is_usual.then_some((source, destination, ip.protocol, ports))
        })??
    } else if ethertype == Ethernet::IPV6 {
        let ports = frame.with(offset + Ipv6::LENGTH, |ports: &mut Ports| *ports)?;
        frame.with(offset, |ip: &mut Ipv6| {
            let (source, destination) = v6_addresses(ip)?;
            Some((source, destination, ip.next_header, ports))
        })??
    } else {
        return None;
    };
    matches!(protocol, Protocol::TCP | Protocol::UDP).then(|| {
        Tuple::new(
            L4Addr::new(source, ports.source.get(), protocol),
            L4Addr::new(destination, ports.destination.get(), protocol),
        )
    })
}

/// Reads the rest of a packet that has its [`usual_tuple`].
#[inline(always)]
pub fn usual<F: Frame>(frame: F, ethertype: Be16, offset: u16, packet: &mut Packet) -> Option<()> {
    let (ip, tuple) = (&mut packet.ip, &packet.tuple);
    (ip.source, ip.destination) = (tuple.source, tuple.destination);
    (ip.protocol, ip.part, ip.offset) = (tuple.protocol, Part::Whole, offset);
    ip.is_v4 = ethertype == Ethernet::IPV4;
    let payload_offset = if ip.is_v4 {
        frame.with(offset, |header| read_ipv4_basics(header, ip))?;
        offset + Ipv4::LENGTH
    } else {
        frame.with(offset, |header| read_ipv6_basics(header, ip))?;
        offset + Ipv6::LENGTH
    };
    ip.payload_offset = payload_offset;
    check_length(frame, packet)?;
    let header_length = read_tcp_or_udp(frame, payload_offset, packet)?;
    accept_transport(packet, header_length)
}

global!(
    /// Reads whatever IP packet lies at `offset`.
    pub fn thoroughly(skb: Skb, packet: &mut Packet, offset: u16) -> Option<()> {
        // Headers are nearly always within reach, and pulling for nothing would copy payload.
        if headers(skb, packet, offset).is_none() || packet.kind == Kind::Error {
            skb.pull(LAST_OFFSET)?;
            headers(skb, packet, offset)?;
        }
        note_segments(skb, packet);
        Some(())
    }
);

#[inline(always)]
pub fn note_segments(skb: Skb, packet: &mut Packet) {
    if skb.segment_size() != 0 {
        let headers = packet.ip.header_length() + packet.transport_header_length;
        // A bundle does not tell. If its packets are too big, the first is sent again on its own.
        let payload = if skb.is_a_bundle() {
            0
        } else {
            skb.segment_size()
        };
        packet.wire_length = u32::from(headers) + payload;
    }
}

global!(
    fn headers(skb: Skb, packet: &mut Packet, offset: u16) -> Option<()> {
        read_ip(
            skb,
            skb.ethertype() == Ethernet::IPV4,
            offset,
            &mut packet.ip,
        )?;
        payload(skb, packet)
    }
);

global!(
    fn payload(skb: Skb, packet: &mut Packet) -> Option<()> {
        check_length(skb, packet)?;
        packet.segment = Segment::default();
        packet.kind = Kind::Portless;
        packet.tuple = tuple(&packet.ip, Ports::default());
        let ip = &packet.ip;
        if ip.part == Part::LaterFragment {
            return Some(());
        }
        match ip.protocol {
            Protocol::TCP | Protocol::UDP | Protocol::SCTP => {
                read_transport(skb, ip.payload_offset, packet)
            }
            ICMP | ICMPV6 if (ip.protocol == ICMP) == ip.is_v4 && ip.part == Part::Whole => {
                read_icmp(skb, packet)
            }
            _ => Some(()),
        }
    }
);

#[inline(always)]
fn check_length<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    let ip = &mut packet.ip;
    // BIG TCP leaves the length field empty.
    if ip.length <= ip.basic_header_length() && frame.is_as_long_as(u16::MAX) {
        ip.length = u16::MAX;
    }
    if ip.length < ip.header_length() || !frame.is_as_long_as(ip.length.saturating_add(ip.offset)) {
        return None;
    }
    packet.wire_length = ip.length.into();
    Some(())
}

#[inline(always)]
fn tuple(ip: &Ip, ports: Ports) -> Tuple {
    Tuple::new(
        L4Addr::new(ip.source, ports.source.get(), ip.protocol),
        L4Addr::new(ip.destination, ports.destination.get(), ip.protocol),
    )
}

#[inline(always)]
fn read_ip<F: Frame>(frame: F, is_v4: bool, offset: u16, ip: &mut Ip) -> Option<()> {
    ip.is_v4 = is_v4;
    ip.offset = offset;
    if is_v4 {
        frame.with(offset, |header| read_ipv4(header, ip))?
    } else {
        frame.with(offset, |header| read_ipv6(header, ip))??;
        skip_extensions(frame, ip)
    }
}

#[inline(always)]
fn part(offset: u16, more_follow: bool) -> Part {
    match (offset, more_follow) {
        (0, false) => Part::Whole,
        (0, true) => Part::FirstFragment,
        _ => Part::LaterFragment,
    }
}

#[inline(always)]
fn read_ipv4(header: &mut Ipv4, ip: &mut Ip) -> Option<()> {
    if !(0x45..=0x4f).contains(&header.version_and_words) {
        return None;
    }
    read_ipv4_basics(header, ip);
    [ip.source, ip.destination] = [header.source, header.destination].map(v4_address);
    ip.payload_offset = ip.offset + u16::from(header.version_and_words & 0xf) * 4;
    ip.protocol = header.protocol;
    let fragment = header.fragment.get();
    ip.part = part(fragment & 0x1fff, fragment & 0x2000 != 0);
    Some(())
}

#[inline(always)]
fn read_ipv4_basics(header: &mut Ipv4, ip: &mut Ip) {
    ip.length = header.length.get();
    ip.hop_limit = header.ttl;
    ip.class = header.tos & DSCP;
    ip.datagram_id = header.id.get().into();
}

#[inline(always)]
fn read_ipv6(header: &mut Ipv6, ip: &mut Ip) -> Option<()> {
    read_ipv6_basics(header, ip);
    (ip.source, ip.destination) = v6_addresses(header)?;
    ip.payload_offset = ip.offset + Ipv6::LENGTH;
    ip.protocol = header.next_header;
    ip.part = Part::Whole;
    Some(())
}

#[inline(always)]
fn read_ipv6_basics(header: &mut Ipv6, ip: &mut Ip) {
    ip.length = header.payload_length.get().saturating_add(Ipv6::LENGTH);
    ip.hop_limit = header.hop_limit;
    ip.class = (header.version_and_class << 4 | header.label[0] >> 4) & DSCP;
}

#[inline(always)]
fn v6_addresses(header: &Ipv6) -> Option<(Address, Address)> {
    let (source, destination) = (v6_address(header.source), v6_address(header.destination));
    // Mapped addresses have no place on the wire, and would pass for IPv4's in every map.
    let is_mapped = source.is_v4() || destination.is_v4();
    (header.version_and_class >> 4 == 6 && !is_mapped).then_some((source, destination))
}

/// Stops at any other header. A routing header, for one, means that the destination is not final.
#[inline(always)]
fn skip_extensions<F: Frame>(frame: F, ip: &mut Ip) -> Option<()> {
    const HOP_BY_HOP: u8 = 0;
    const FRAGMENT: u8 = 44;
    const DESTINATION_OPTIONS: u8 = 60;

    for _ in 0..MOST_EXTENSION_HEADERS {
        let kind = ip.protocol.number;
        if !matches!(kind, HOP_BY_HOP | FRAGMENT | DESTINATION_OPTIONS)
            || ip.part == Part::LaterFragment
        {
            break;
        }
        frame.with(ip.payload_offset, |header: &mut Extension| {
            ip.protocol = header.next_header;
            ip.payload_offset += Extension::LENGTH;
            if kind == FRAGMENT {
                let fragment = header.fragment.get();
                ip.part = part(fragment >> 3, fragment & 1 != 0);
                ip.datagram_id = header.id.get();
            } else {
                ip.payload_offset += u16::from(header.extra_octets) * 8;
            }
        })?;
        if ip.payload_offset > LAST_TRANSPORT_OFFSET {
            return None;
        }
    }
    Some(())
}

#[inline(always)]
fn read_transport<F: Frame>(frame: F, offset: u16, packet: &mut Packet) -> Option<()> {
    let segment = &mut packet.segment;
    let header_length = if packet.ip.protocol != Protocol::SCTP {
        read_tcp_or_udp(frame, offset, packet)?
    } else if frame.is_a_bundle() {
        segment.control = Control::ACK;
        frame.with(offset, |_: &mut Sctp| Sctp::LENGTH)?
    } else {
        frame.with(offset + Sctp::LENGTH, |chunk: &mut Chunk| {
            segment.control = chunk_as_control(chunk.kind);
            Sctp::LENGTH + Chunk::LENGTH
        })?
    };
    let ports = frame.with(offset, |ports: &mut Ports| *ports)?;
    packet.tuple.source_port = ports.source.get();
    packet.tuple.destination_port = ports.destination.get();
    accept_transport(packet, header_length)
}

/// Returns the header's length.
#[inline(always)]
fn read_tcp_or_udp<F: Frame>(frame: F, offset: u16, packet: &mut Packet) -> Option<u16> {
    if packet.ip.protocol == Protocol::UDP {
        packet.segment = Segment::default();
        return frame.with(offset, |_: &mut Udp| Udp::LENGTH);
    }
    frame.with(offset, |tcp: &mut Tcp| {
        packet.segment = Segment {
            sequence: tcp.sequence.get(),
            acknowledgment: tcp.acknowledgment.get(),
            control: Control::from_bits_truncate(tcp.control),
        };
        Some(u16::from(tcp.data_offset >> 4) * 4).filter(|&length| length >= Tcp::LENGTH)
    })?
}

#[inline(always)]
fn accept_transport(packet: &mut Packet, header_length: u16) -> Option<()> {
    packet.transport_header_length = header_length;
    packet.kind = Kind::Transport;
    (header_length <= packet.ip.payload_length()).then_some(())
}

/// An SCTP association opens and closes as a TCP connection does, closely enough to track it.
#[inline(always)]
fn chunk_as_control(chunk_type: u8) -> Control {
    const INIT: u8 = 1;
    const INIT_ACK: u8 = 2;
    const ABORT: u8 = 6;
    const SHUTDOWN_COMPLETE: u8 = 14;
    match chunk_type {
        INIT => Control::SYN,
        // Anybody gets this one. What follows it shows that the client has returned its cookie.
        INIT_ACK => Control::empty(),
        ABORT | SHUTDOWN_COMPLETE => Control::RST,
        _ => Control::ACK,
    }
}

#[inline(always)]
fn read_icmp<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    let Packet { ip, quoted, .. } = packet;
    let body = ip.payload_offset + Icmp::LENGTH;
    let icmp_kind = frame.with(ip.payload_offset, |icmp: &mut Icmp| icmp.kind)?;
    if !matches!((ip.is_v4, icmp_kind), (true, 3 | 11 | 12) | (false, 1..=4)) {
        return Some(());
    }
    read_ip(frame, ip.is_v4, body, quoted)?;
    // Every error quotes at least eight bytes past the IP header, and goes to that packet's source.
    if quoted.payload_offset + Udp::LENGTH - ip.offset > ip.length
        || quoted.payload_offset > LAST_TRANSPORT_OFFSET
        || quoted.source != ip.destination
        || quoted.part == Part::LaterFragment
    {
        return None;
    }
    let ports = frame.with(quoted.payload_offset, |start: &mut Udp| start.ports)?;
    packet.tuple = tuple(quoted, ports).reversed();
    packet.kind = Kind::Error;
    Some(())
}
