//! Gives a datagram's later fragments the ports of its first, so that they follow it.

use aya_ebpf::bindings::BPF_ANY;
use proxy_common::net::{Datagram, DatagramKey};

use crate::{
    maps::{FRAGMENTS, Find as _},
    parse::{Kind, Packet, Part},
};

#[inline(never)]
pub fn follow(packet: &mut Packet) {
    let key = DatagramKey {
        source: packet.ip.source,
        destination: packet.ip.destination,
        id: packet.ip.datagram_id,
        protocol: packet.ip.protocol,
        padding: [0; 3],
    };
    if packet.kind == Kind::Transport {
        let datagram = Datagram {
            source_port: packet.tuple.source_port,
            destination_port: packet.tuple.destination_port,
            length: packet.wire_length,
        };
        let _ = FRAGMENTS.insert(key, datagram, BPF_ANY.into());
    } else if packet.ip.part == Part::LaterFragment
        && let Some(datagram) = FRAGMENTS.find(&key)
    {
        packet.tuple.source_port = datagram.source_port;
        packet.tuple.destination_port = datagram.destination_port;
        packet.wire_length = packet.wire_length.max(datagram.length);
        packet.kind = Kind::Transport;
    }
}
