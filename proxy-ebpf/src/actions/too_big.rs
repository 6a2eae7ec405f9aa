//! Turns a packet into the ICMP error which says that it is too big for its path.

use bytemuck::{cast, cast_ref};
use proxy_common::{
    checksum::Sum,
    net::{Address, Protocol},
    segment::Control,
};

use crate::{
    bpf::global::global,
    context::{Context, Quote},
    packet::{
        frame::Frame as _,
        headers::{
            Be16, Be32, Header as _, ICMP, ICMPV6, Icmp, Ipv4, Ipv6, Tcp, Udp, v4_words, v6_words,
        },
        parse::{Ip, Kind, Part},
        skb::Skb,
    },
};

const HOP_LIMIT: u8 = 64;

global!(
    /// Returns `None` for a packet that must not be answered, and if the kernel refuses a step.
    pub fn answer(skb: Skb, cx: &mut Context) -> Option<()> {
        let packet = &cx.packet;
        if packet.kind != Kind::Transport
            || packet.ip.part == Part::LaterFragment
            || packet.segment.control.contains(Control::RST)
            || !is_one_host(&packet.ip.source)
        {
            return None;
        }
        let (kind, code) = if packet.ip.is_v4 { (3, 4) } else { (2, 0) };
        let error = Icmp {
            kind,
            code,
            checksum: 0,
            mtu: Be32::new(cx.hop.mtu.into()),
        };
        quote_in(skb, cx, error)
    }
);

#[inline(always)]
fn is_one_host(address: &Address) -> bool {
    let [first_of_v6, .., first_of_v4, _, _, _] = address.octets;
    if address.is_v4() {
        (1..224).contains(&first_of_v4)
    } else {
        first_of_v6 != 0xff && *address != Address::default()
    }
}

#[inline(always)]
fn quote_in(skb: Skb, cx: &mut Context, mut error: Icmp) -> Option<()> {
    let ip = &cx.packet.ip;
    let is_udp = ip.protocol == Protocol::UDP;
    let quoted = ip.header_length() + if is_udp { Udp::LENGTH } else { Tcp::LENGTH };
    if quoted > Quote::LENGTH {
        return None;
    }
    skb.resize(ip.offset + quoted)?;
    if is_udp {
        skb.with(ip.payload_offset, |udp: &mut Udp| {
            udp.checksum = 0;
            udp.checksum = settled(cast_ref::<_, [u16; 4]>(udp));
        })?;
    } else {
        skb.with(ip.payload_offset, |tcp: &mut Tcp| {
            tcp.checksum = 0;
            tcp.checksum = settled(cast_ref::<_, [u16; 10]>(tcp));
        })?;
    }
    cx.quote.fill(0);
    skb.load(ip.offset, quoted, &mut cx.quote)?;

    skb.insert_room(ip.basic_header_length() + Icmp::LENGTH)?;
    let protocol = if ip.is_v4 { ICMP } else { ICMPV6 };
    write_ip_header(skb, ip, protocol, Icmp::LENGTH + quoted)?;
    let mut sum = Sum::of(&cast::<_, [u16; 4]>(error)) + Sum::of(&cx.quote);
    if !ip.is_v4 {
        sum = sum + pseudo_header(ip, protocol, Icmp::LENGTH + quoted);
    }
    error.checksum = sum.checksum();
    skb.with(ip.offset + ip.basic_header_length(), |icmp| *icmp = error)
}

/// A device may still be due to finish the quoted header's checksum, which would spoil the
/// error's own. Finishing replaces the field `x` by `-(x + rest)`, so it leaves `-rest / 2` alone.
#[inline(always)]
fn settled(rest: &[u16]) -> u16 {
    Sum::of(rest).checksum().rotate_right(1)
}

/// Writes the header of an answer in the place of `asked`.
#[inline(never)]
fn write_ip_header(skb: Skb, asked: &Ip, protocol: Protocol, payload: u16) -> Option<()> {
    if asked.is_v4 {
        skb.with(asked.offset, |header: &mut Ipv4| {
            *header = Ipv4 {
                version_and_words: 0x45,
                length: Be16::new(Ipv4::LENGTH + payload),
                fragment: Be16::new(0x4000),
                ttl: HOP_LIMIT,
                protocol,
                source: v4_words(&asked.destination),
                destination: v4_words(&asked.source),
                ..Ipv4::default()
            };
            header.checksum = Sum::of(cast_ref::<_, [u16; 10]>(header)).checksum();
        })
    } else {
        skb.with(asked.offset, |header| {
            *header = Ipv6 {
                version_and_class: 0x60,
                label: [0; 3],
                payload_length: Be16::new(payload),
                next_header: protocol,
                hop_limit: HOP_LIMIT,
                source: v6_words(&asked.destination),
                destination: v6_words(&asked.source),
            };
        })
    }
}

/// The sum of an answer's pseudo-header. A mapped address's prefix is a one's-complement zero, so
/// one formula serves both families.
#[inline(always)]
fn pseudo_header(asked: &Ip, protocol: Protocol, payload: u16) -> Sum {
    Sum::of(&v6_words(&asked.source))
        + Sum::of(&v6_words(&asked.destination))
        + Sum::of(&[Be16::new(protocol.number.into()).0, Be16::new(payload).0])
}
