//! A conntrack entry, and its form on the wire (`nfnetlink_conntrack.h`).

use std::net::IpAddr;

use proxy_common::{
    flow::Direction,
    net::{Address, L4Addr, Protocol, Tuple},
};

use crate::linux::netlink::{Attributes, Writer};

const ORIGINAL: u16 = 1;
pub(super) const REPLY: u16 = 2;
pub(super) const STATUS: u16 = 3;
pub(super) const PROTOCOL_INFO: u16 = 4;
const HELPER: u16 = 5;
pub(super) const TIMEOUT: u16 = 7;
pub(super) const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;

mod tuple {
    pub const ADDRESSES: u16 = 1;
    pub const PORTS: u16 = 2;
    pub const ZONE: u16 = 3;
    /// The source's attribute and the destination's.
    pub const V4: [u16; 2] = [1, 2];
    pub const V6: [u16; 2] = [3, 4];
    pub const PROTOCOL: u16 = 1;
    pub const PORT: [u16; 2] = [2, 3];
}

pub(super) mod status {
    pub const SEEN_REPLY: u32 = 1 << 1;
    pub const ASSURED: u32 = 1 << 2;
    pub const CONFIRMED: u32 = 1 << 3;
    pub const DESTINATION_NAT: u32 = 1 << 5;
    pub const ADJUSTS_SEQUENCE: u32 = 1 << 6;
}

pub(super) mod tcp {
    pub const INFO: u16 = 1;
    pub const STATE: u16 = 1;
    pub const ORIGINAL_FLAGS: u16 = 4;
    pub const REPLY_FLAGS: u16 = 5;

    pub const ESTABLISHED: u8 = 3;
    pub const FIN_WAIT: u8 = 4;
    pub const CLOSE_WAIT: u8 = 5;
    pub const LAST_ACK: u8 = 6;
    pub const CLOSE: u8 = 8;

    pub const CLOSED_FIRST: u8 = 1 << 2;
    pub const BE_LIBERAL: u8 = 1 << 3;
    pub const DATA_UNACKNOWLEDGED: u8 = 1 << 4;
    pub const MAXACK_SET: u8 = 1 << 5;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Opening,
    Open,
    /// By the side that sends in this direction.
    HalfClosed(Direction),
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Entry {
    /// As the first packet came in.
    pub original: Tuple,
    /// As replies come in.
    pub reply: Tuple,
    pub stage: Stage,
    /// Seconds until it expires.
    pub timeout: u32,
    pub mark: u32,
    /// Of the original direction. The default is 0.
    pub zone: u16,
    pub id: u32,
    pub is_answered: bool,
    /// For UDP: whether conntrack takes it for a stream.
    pub is_assured: bool,
    /// Whether a helper or a SYN proxy must see all of its packets.
    pub needs_every_packet: bool,
    /// For TCP: whether the client has sent data that has not been acknowledged.
    pub client_awaits_acknowledgment: bool,
}

impl Entry {
    /// Returns `None` for a protocol that has no ports.
    pub(super) fn parse(entry: Attributes<'_>) -> Option<Self> {
        let original = entry.nested(ORIGINAL);
        let zone = entry.be16(ZONE).or_else(|| original.be16(tuple::ZONE));
        Some(Self {
            original: parse_tuple(original)?,
            reply: parse_tuple(entry.nested(REPLY))?,
            stage: parse_stage(entry),
            timeout: entry.be32(TIMEOUT).unwrap_or(0),
            mark: entry.be32(MARK).unwrap_or(0),
            zone: zone.unwrap_or(0),
            id: entry.be32(ID)?,
            is_answered: entry.be32(STATUS).unwrap_or(0) & status::SEEN_REPLY != 0,
            is_assured: entry.be32(STATUS).unwrap_or(0) & status::ASSURED != 0,
            needs_every_packet: entry.get(HELPER).is_some()
                || entry.be32(STATUS).unwrap_or(0) & status::ADJUSTS_SEQUENCE != 0,
            client_awaits_acknowledgment: client_flags(entry) & tcp::DATA_UNACKNOWLEDGED != 0,
        })
    }

    /// Whether netfilter translates its destination.
    pub fn is_redirected(&self) -> bool {
        self.reply.from() != self.original.to()
    }

    pub(super) fn name(&self, request: &mut Writer) {
        name_tuple(request, &self.original);
        request.be32(ID, self.id);
        // A kernel without zones refuses the attribute.
        if self.zone != 0 {
            request.put(ZONE, self.zone.to_be_bytes());
        }
    }
}

fn parse_tuple(attributes: Attributes<'_>) -> Option<Tuple> {
    let addresses = attributes.nested(tuple::ADDRESSES);
    let ports = attributes.nested(tuple::PORTS);
    let [number] = ports.array(tuple::PROTOCOL)?;
    let socket = |end: usize| {
        let v4 = addresses.array::<4>(tuple::V4[end]).map(IpAddr::from);
        let ip = v4.or_else(|| addresses.array::<16>(tuple::V6[end]).map(IpAddr::from))?;
        let port = ports.be16(tuple::PORT[end])?;
        Some(L4Addr::new(ip.into(), port, Protocol { number }))
    };
    Some(Tuple::new(socket(0)?, socket(1)?))
}

fn client_flags(entry: Attributes<'_>) -> u8 {
    let info = entry.nested(PROTOCOL_INFO).nested(tcp::INFO);
    let [flags, _mask] = info.array(tcp::ORIGINAL_FLAGS).unwrap_or_default();
    flags
}

fn parse_stage(entry: Attributes<'_>) -> Stage {
    let info = entry.nested(PROTOCOL_INFO).nested(tcp::INFO);
    match info.array(tcp::STATE) {
        Some([tcp::ESTABLISHED]) => Stage::Open,
        Some([tcp::FIN_WAIT | tcp::CLOSE_WAIT]) if client_flags(entry) & tcp::CLOSED_FIRST != 0 => {
            Stage::HalfClosed(Direction::Forward)
        }
        Some([tcp::FIN_WAIT | tcp::CLOSE_WAIT]) => Stage::HalfClosed(Direction::Reply),
        Some([tcp::LAST_ACK..=tcp::CLOSE]) => Stage::Closed,
        None if entry.be32(STATUS).unwrap_or(0) & status::SEEN_REPLY != 0 => Stage::Open,
        _ => Stage::Opening,
    }
}

pub(super) fn name_tuple(request: &mut Writer, tuple: &Tuple) {
    request.nest(ORIGINAL, |inner| write_tuple(inner, tuple));
}

pub(super) fn write_tuple(writer: &mut Writer, sockets: &Tuple) {
    writer.nest(tuple::ADDRESSES, |inner| {
        write_address(inner, [tuple::V4[0], tuple::V6[0]], sockets.source);
        write_address(inner, [tuple::V4[1], tuple::V6[1]], sockets.destination);
    });
    writer.nest(tuple::PORTS, |inner| {
        inner
            .put(tuple::PROTOCOL, [sockets.protocol.number])
            .put(tuple::PORT[0], sockets.source_port.to_be_bytes())
            .put(tuple::PORT[1], sockets.destination_port.to_be_bytes());
    });
}

pub(super) fn write_address(writer: &mut Writer, [v4, v6]: [u16; 2], address: Address) {
    match address.ip() {
        IpAddr::V4(ip) => writer.put(v4, ip.octets()),
        IpAddr::V6(ip) => writer.put(v6, ip.octets()),
    };
}

/// The UDP entries that a change may have made stale. An unspecified address or port stands for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspect {
    /// Those for this socket. With the unspecified address, for this port.
    Frontend(L4Addr),
    /// Those whose replies come from this one.
    Backend(L4Addr),
}

pub(super) fn only_udp(request: &mut Writer, suspect: Option<Suspect>) {
    const BY_ADDRESS: [u32; 2] = [1, 1 << 1];
    const BY_PROTOCOL: u32 = 1 << 3;
    const BY_PORT: [u32; 2] = [1 << 4, 1 << 5];
    // The tuples have the same numbers in the filter as in the entry.
    let (direction, end, socket) = match suspect {
        None => (ORIGINAL, 1, None),
        Some(Suspect::Frontend(socket)) => (ORIGINAL, 1, Some(socket)),
        Some(Suspect::Backend(socket)) => (REPLY, 0, Some(socket)),
    };
    let mut fields = BY_PROTOCOL;
    request.nest(direction, |wanted| {
        if let Some(socket) = socket.filter(|it| !it.address.ip().is_unspecified()) {
            wanted.nest(tuple::ADDRESSES, |it| {
                write_address(it, [tuple::V4[end], tuple::V6[end]], socket.address);
            });
            fields |= BY_ADDRESS[end];
        }
        wanted.nest(tuple::PORTS, |ports| {
            ports.put(tuple::PROTOCOL, [Protocol::UDP.number]);
            if let Some(socket) = socket.filter(|it| it.port != 0) {
                ports.put(tuple::PORT[end], socket.port.to_be_bytes());
                fields |= BY_PORT[end];
            }
        });
    });
    request.nest(FILTER, |filter| {
        _ = filter.put(direction, fields.to_ne_bytes());
    });
}

pub(super) fn set_timeout(request: &mut Writer, seconds: u32) {
    request.be32(TIMEOUT, seconds);
}

pub(super) fn be_liberal(request: &mut Writer) {
    set_tcp_flags(request, tcp::BE_LIBERAL, tcp::BE_LIBERAL);
}

pub(super) fn forget_window(request: &mut Writer) {
    set_tcp_flags(request, 0, tcp::DATA_UNACKNOWLEDGED | tcp::MAXACK_SET);
}

/// In both directions.
fn set_tcp_flags(request: &mut Writer, flags: u8, mask: u8) {
    request.nest(PROTOCOL_INFO, |info| {
        info.nest(tcp::INFO, |inner| {
            inner
                .put(tcp::ORIGINAL_FLAGS, [flags, mask])
                .put(tcp::REPLY_FLAGS, [flags, mask]);
        });
    });
}

pub(super) fn only_redirected(request: &mut Writer) {
    request
        .be32(STATUS, status::DESTINATION_NAT)
        .be32(STATUS_MASK, status::DESTINATION_NAT);
}

pub(super) fn only_unanswered_and_untranslated(request: &mut Writer) {
    request
        .be32(STATUS, 0)
        .be32(STATUS_MASK, status::SEEN_REPLY | status::DESTINATION_NAT);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_entry_is_named_by_its_own_tuple_zone_and_id(
            ips: [IpAddr; 2], ports: [u16; 2], zone: u16, id: u32,
        ) {
            let socket = |end: usize| L4Addr::new(ips[end].into(), ports[end], Protocol::UDP);
            let original = Tuple::new(socket(0), socket(1));
            let reply = original.reversed();
            let entry = Entry { original, reply, stage: Stage::Opening, timeout: 0, mark: 0, zone, id, is_answered: false, is_assured: false, needs_every_packet: false, client_awaits_acknowledgment: false };
            let mut wire = Writer::default();
            entry.name(&mut wire);
            wire.nest(REPLY, |inner| write_tuple(inner, &reply));
            prop_assert_eq!(Entry::parse(Attributes(wire.bytes())), Some(entry));
        }
    }
}
