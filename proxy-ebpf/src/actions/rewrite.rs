//! Does the NAT: rewrites a packet's tuple, and updates every checksum that covers it.

use bytemuck::{cast, cast_mut};
use proxy_common::{
    checksum::{Sum, crc32c_change},
    net::{Address, Protocol, Tuple},
};

use crate::{
    bpf::global::global,
    context::Context,
    packet::{
        frame::{Change, Frame},
        headers::{
            Be16, Header as _, ICMP_CHECKSUM_AT, Ipv4, Ipv6, Ports, Sctp, TCP_CHECKSUM_AT, Tcp,
            UDP_CHECKSUM_AT, Udp, join, v4_words, v6_words,
        },
        parse::{Ip, Kind, Packet, Part},
        skb::Skb,
    },
};

/// Gives the context's packet its translated tuple. With `is_routed`, the programs stand in for
/// the router, and the packet uses up a hop.
#[inline(always)]
pub fn packet(skb: Skb, cx: &Context, is_routed: bool) -> Option<()> {
    // Each is a call of its own, to keep its stack from the others.
    if cx.packet.kind == Kind::Error {
        of_error(skb, cx, is_routed)
    } else if cx.packet.ip.protocol == Protocol::SCTP {
        of_sctp(skb, cx, is_routed)
    } else {
        usual(skb, cx, is_routed)
    }
}

global!(
    fn usual(skb: Skb, cx: &Context, is_routed: bool) -> Option<()> {
        tcp_or_udp(skb, &cx.packet.ip, &cx.translated, is_routed)
    }
);

global!(
    fn of_error(skb: Skb, cx: &Context, is_routed: bool) -> Option<()> {
        error(skb, &cx.packet, &cx.translated, is_routed)
    }
);

global!(
    fn of_sctp(skb: Skb, cx: &Context, is_routed: bool) -> Option<()> {
        sctp(skb, &cx.packet.ip, &cx.translated, is_routed)
    }
);

#[inline(always)]
pub fn tcp_or_udp<F: Frame>(frame: F, ip: &Ip, to: &Tuple, is_routed: bool) -> Option<()> {
    let addresses = set_outer(frame, ip, &to.source, &to.destination, is_routed)?;
    if ip.part == Part::LaterFragment {
        return Some(());
    }
    let message = frame.with(ip.payload_offset, |ports| set_ports(ports, to))?;
    let is_udp = ip.protocol == Protocol::UDP;
    let checksum = ip.payload_offset
        + if is_udp {
            UDP_CHECKSUM_AT
        } else {
            TCP_CHECKSUM_AT
        };
    frame.update_checksum(checksum, Change { addresses, message }, is_udp)
}

/// SCTP's CRC covers the ports but no addresses.
#[inline(always)]
fn sctp<F: Frame>(frame: F, ip: &Ip, to: &Tuple, is_routed: bool) -> Option<()> {
    // Updating the CRC takes the whole message's length, which no fragment tells.
    if ip.part != Part::Whole {
        return None;
    }
    let _ = set_outer(frame, ip, &to.source, &to.destination, is_routed)?;
    frame.with(ip.payload_offset, |sctp: &mut Sctp| {
        let old = join(cast(sctp.ports));
        let _ = set_ports(&mut sctp.ports, to);
        // An empty field is left for a NIC to fill.
        if join(sctp.crc) != 0 {
            let change = crc32c_change(old ^ join(cast(sctp.ports)), ip.payload_length());
            sctp.crc = cast(join(sctp.crc) ^ change);
        }
    })
}

/// The quoted packet went the other way, and must look as its sender sent it.
#[inline(always)]
fn error<F: Frame>(frame: F, packet: &Packet, to: &Tuple, is_routed: bool) -> Option<()> {
    let Packet { ip, quoted, .. } = packet;
    let as_sent = to.reversed();

    let addresses = set_addresses(frame, quoted, &as_sent.source, &as_sent.destination, false)?;
    let ports = frame.with(quoted.payload_offset, |ports| set_ports(ports, &as_sent))?;
    let quotes_tcp_header = quoted.payload_offset + Tcp::LENGTH - ip.offset <= ip.length;
    let checksum = match quoted.protocol {
        Protocol::UDP => frame.with(quoted.payload_offset, |udp: &mut Udp| {
            (addresses + ports).apply_to_udp(&mut udp.checksum)
        })?,
        Protocol::TCP if quotes_tcp_header => frame
            .with(quoted.payload_offset, |tcp: &mut Tcp| {
                (addresses + ports).apply(&mut tcp.checksum)
            })?,
        _ => Sum::default(),
    };

    // A router on the way keeps its address, unless it is on the side that the translation hides.
    let is_hidden = to.source != packet.tuple.source;
    let sender = if is_hidden { &to.source } else { &ip.source };
    let outer = set_outer(frame, ip, sender, &to.destination, is_routed)?;

    // A quoted IPv4 header still sums to zero. Only ICMPv6 has a pseudo-header.
    let mut change = Change {
        addresses: Sum::default(),
        message: ports + checksum,
    };
    if !ip.is_v4 {
        change.addresses = outer;
        change.message = change.message + addresses;
    }
    frame.update_checksum(ip.payload_offset + ICMP_CHECKSUM_AT, change, false)
}

#[inline(always)]
fn set_ports(ports: &mut Ports, to: &Tuple) -> Sum {
    let new = [to.source_port, to.destination_port].map(|port| Be16::new(port).0);
    Sum::replace(cast_mut(ports), new)
}

#[inline(always)]
fn set_outer<F: Frame>(
    frame: F,
    ip: &Ip,
    source: &Address,
    destination: &Address,
    is_routed: bool,
) -> Option<Sum> {
    let change = set_addresses(frame, ip, source, destination, is_routed)?;
    // IPv6 has no header checksum to cancel these changes out.
    if !ip.is_v4 {
        let one_hop_less = !Be16::new(is_routed.into()).0;
        frame.note_change(change + Sum::of(&[one_hop_less]));
    }
    Some(change)
}

/// Returns the change to the addresses alone.
#[inline(always)]
fn set_addresses<F: Frame>(
    frame: F,
    ip: &Ip,
    source: &Address,
    destination: &Address,
    is_routed: bool,
) -> Option<Sum> {
    let hops = u8::from(is_routed);
    if ip.is_v4 {
        frame.with(ip.offset, |header: &mut Ipv4| {
            let change = Sum::replace(&mut header.source, v4_words(source))
                + Sum::replace(&mut header.destination, v4_words(destination));
            header.ttl -= hops;
            let ttl_change = Sum::of(&[!u16::from_ne_bytes([hops, 0])]);
            let _ = (change + ttl_change).apply(&mut header.checksum);
            change
        })
    } else {
        frame.with(ip.offset, |header: &mut Ipv6| {
            header.hop_limit -= hops;
            Sum::replace(&mut header.source, v6_words(source))
                + Sum::replace(&mut header.destination, v6_words(destination))
        })
    }
}
