//! Very many UDP flows, from outside clients that do not exist.

use std::{
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use anyhow::Result;
use etherparse::PacketBuilder;

use crate::{Cluster, Proxy, address::OUTSIDE_CLIENTS};

const PORTS: u32 = 50_000;
const FIRST_PORT: u32 = 10_000;
const FIRST_HOST: u16 = 100;

impl Cluster {
    /// Has the first node receive one datagram for `to` from each of so many sockets.
    pub fn send_crowd(&self, to: SocketAddr, flows: u32) -> Result<()> {
        let (router, node) = (&self.router, self.node(0));
        let wire = router.packet_socket(router.port(node))?;
        let has_xdp = matches!(node.agent.proxy(), Proxy::Sluice { xdp: true, .. });
        let mut frame = Vec::new();
        for flow in 0..flows {
            let from = OUTSIDE_CLIENTS.host(FIRST_HOST + u16::try_from(flow / PORTS)?);
            let link = PacketBuilder::ethernet2(router.addresses().mac(), node.addresses().mac());
            let packet = match to.ip() {
                IpAddr::V4(ip) => link.ipv4(from.v4.octets(), ip.octets(), 64),
                IpAddr::V6(ip) => link.ipv6(from.v6.octets(), ip.octets(), 64),
            };
            frame.clear();
            packet
                .udp((FIRST_PORT + flow % PORTS).try_into()?, to.port())
                .write(&mut frame, b"")?;
            wire.send(&frame)?;
            // With XDP a veth has a ring of 256 frames, and loses anybody's once that is full.
            if has_xdp && flow % 32 == 0 {
                thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }
}
