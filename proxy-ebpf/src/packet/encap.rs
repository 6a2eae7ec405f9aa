//! The headers around a packet that one node relays to another, for direct server return.
//!
//! They are IP, UDP and a [`DsrHeader`]. NICs and routers spread UDP by its source port, which here
//! is the flow's own, and clouds pass it. The client's packet follows as it came.

use bytemuck::{Pod, Zeroable, cast, cast_ref};
use proxy_common::{
    checksum::Sum,
    flow::{Flow, Role, Sent},
    net::{L4Addr, Protocol, Tuple},
    node::RELAY_PORT,
};

use crate::packet::{
    frame::Frame,
    headers::{Be16, Header as _, Ipv4, Ipv6, Ports, Udp, v4_words, v6_address, v6_words},
    parse::{Ip, Kind, Packet},
};

const MAGIC: [u8; 2] = *b"Sl";
const VERSION: u8 = 1;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DsrHeader {
    magic: [u8; 2],
    version: u8,
    /// Not 0 on the copy that the backend's node sends back, to tell how the connection stands.
    pub is_update: u8,
    /// What the sender knows the client and the backend to have sent.
    pub sent: [Sent; 2],
    backend_port: Be16,
    backend: [u16; 8],
}

impl DsrHeader {
    #[inline(always)]
    pub fn of(flow: &Flow) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            is_update: (flow.role == Role::DECAPSULATED).into(),
            sent: flow.sent(),
            backend_port: Be16::new(flow.backend_port),
            backend: *cast_ref(&flow.backend),
        }
    }

    #[inline(always)]
    pub fn is_valid(&self) -> bool {
        u16::from_ne_bytes(self.magic) == u16::from_ne_bytes(MAGIC) && self.version == VERSION
    }

    #[inline(always)]
    pub fn backend(&self, protocol: Protocol) -> L4Addr {
        L4Addr::new(v6_address(self.backend), self.backend_port.get(), protocol)
    }

    #[inline(always)]
    pub fn sum(&self) -> Sum {
        Sum::of(cast_ref::<_, [u16; 12]>(self))
    }
}

#[inline(always)]
pub fn may_be_around(packet: &Packet) -> bool {
    packet.tuple.destination_port == RELAY_PORT
        && packet.kind == Kind::Transport
        && packet.ip.protocol == Protocol::UDP
        && packet.is_plain()
}

/// The outer headers are of the packet's own family.
#[inline(always)]
pub fn length(ip: &Ip) -> u16 {
    ip.basic_header_length() + Udp::LENGTH + DsrHeader::LENGTH
}

/// The outer tuple.
#[inline(always)]
pub fn tuple(flow: &Flow) -> Tuple {
    const DYNAMIC_PORTS: u16 = 0xc000;
    let port = DYNAMIC_PORTS | (flow.seed & 0x3fff) as u16;
    Tuple::new(
        L4Addr::new(flow.relay_source(), port, Protocol::UDP),
        L4Addr::new(flow.source, RELAY_PORT, Protocol::UDP),
    )
}

/// Fills the room that has been made where `inner` began.
#[inline(always)]
pub fn write<F: Frame>(
    frame: F,
    inner: &Ip,
    outer: &Tuple,
    header: impl Fn() -> DsrHeader,
) -> Option<()> {
    // Above 64 KiB the length fields stay empty, as in BIG TCP, until the packet is segmented.
    let total = inner.length.checked_add(length(inner)).unwrap_or(0);
    let payload = total.saturating_sub(inner.basic_header_length());
    if inner.is_v4 {
        frame.with(inner.offset, |header: &mut Ipv4| {
            *header = Ipv4 {
                version_and_words: 0x45,
                tos: inner.class,
                length: Be16::new(total),
                fragment: Be16::new(0x4000),
                ttl: HOP_LIMIT,
                protocol: Protocol::UDP,
                source: v4_words(&outer.source),
                destination: v4_words(&outer.destination),
                ..Ipv4::default()
            };
            header.checksum = Sum::of(cast_ref::<_, [u16; 10]>(header)).checksum();
        })?;
    } else {
        let ipv6 = Ipv6 {
            version_and_class: 0x60 | inner.class >> 4,
            label: [inner.class << 4, 0, 0],
            payload_length: Be16::new(payload),
            next_header: Protocol::UDP,
            hop_limit: HOP_LIMIT,
            source: v6_words(&outer.source),
            destination: v6_words(&outer.destination),
        };
        frame.with(inner.offset, |place| *place = ipv6)?;
        frame.note_change(Sum::of(cast_ref::<_, [u16; 20]>(&ipv6)));
    }
    // It has no checksum, as is usual for tunnels: the packet within has its own.
    let udp = Udp {
        ports: Ports {
            source: Be16::new(outer.source_port),
            destination: Be16::new(outer.destination_port),
        },
        length: Be16::new(payload),
        checksum: 0,
    };
    let offset = inner.offset + inner.basic_header_length();
    frame.with(offset, |place| *place = udp)?;
    let sum = frame.with(offset + Udp::LENGTH, |place: &mut DsrHeader| {
        *place = header();
        place.sum()
    })?;
    frame.note_change(Sum::of(&cast::<_, [u16; 4]>(udp)) + sum);
    Some(())
}
