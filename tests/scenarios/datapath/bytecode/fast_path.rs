//! What TC and XDP make of a flow that has been promoted. The test writes its entry.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use bytemuck::cast;
use lab::{Lab, Scenario, Shape, UPLINK, eventually};
use nix::time::{ClockId, clock_gettime};
use proxy_common::{
    fast::{FastEntry, Standing},
    hop::NextHop,
    net::{L4Addr, Protocol, Tuple},
    time::Instant,
};

use super::{
    packet::{ACK, Body, FIN, Packet, RST, SYN},
    rig::{
        Hook::{Ingress, Xdp},
        REDIRECT, Rig, XDP_TX,
    },
};
use crate::support::kernel::{index_of, put, settings};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(tc_and_xdp_translate_as_netfilter_did),
        Scenario::new(udp_without_a_checksum_gets_none).in_one_family(),
        Scenario::new(unusual_packets_of_a_promoted_flow_take_the_kernel_path)
            .everyday_on(Shape::has_xdp),
    ]
}

fn masqueraded(rig: &Rig, packet: &Packet) -> Packet {
    let source = SocketAddr::new(rig.lab.node(0).address(rig.lab.family), 4321);
    packet.between(source, rig.backend).routed()
}

fn tuple_of(packet: &Packet) -> Tuple {
    let protocol = match packet.body {
        Body::Udp(_) => Protocol::UDP,
        _ => Protocol::TCP,
    };
    let [from, to] =
        [packet.from, packet.to].map(|it| L4Addr::new(it.ip().into(), it.port(), protocol));
    Tuple::new(from, to)
}

/// The entry is trusted for a second or so.
fn promote(rig: &Rig, packet: &Packet) -> Result<()> {
    let (node, key) = (rig.lab.node(0), tuple_of(packet));
    let (uplink, epochs) = (index_of(node, UPLINK)?, settings(node)?.epochs);
    let clock = std::time::Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE)?);
    let now = Instant::from_nanos(clock.as_nanos().try_into()?);
    let mut entry = FastEntry::default();
    entry.reset(&key, now);
    entry.made_at.millis = now.millis.wrapping_sub(10_000);
    entry.translated = tuple_of(&masqueraded(rig, packet));
    entry.hop = NextHop {
        from: uplink,
        to: uplink,
        macs: cast([rig.lab.router.addresses().mac(), node.addresses().mac()].map(words)),
        mtu: 1500,
        is_ready: 1,
        ..NextHop::default()
    };
    entry.received_by = words(node.addresses().mac());
    (entry.standing, entry.checked_at, entry.epochs) = (Standing::PROMOTED, now, epochs);
    put(node, "fast", &key, &entry)
}

fn words(mac: [u8; 6]) -> [u16; 3] {
    cast(mac)
}

fn both_turn(rig: &Rig, packet: &[u8], into: &[u8]) -> Result<()> {
    let expected = rig.outbound(into);
    rig.run(Ingress, packet)?
        .is(REDIRECT, &expected)
        .context("TC")?;
    rig.run(Xdp, packet)?.is(XDP_TX, &expected).context("XDP")
}

fn is_translated(rig: &Rig, packet: &Packet) -> Result<()> {
    both_turn(rig, &packet.bytes(), &masqueraded(rig, packet).bytes())
}

fn tc_and_xdp_translate_as_netfilter_did(lab: &Lab) -> Result<()> {
    let rig = Rig::new(lab)?;
    for body in [
        Body::tcp(ACK, 8, 901),
        Body::Udp(0),
        Body::Udp(101),
        Body::Udp(1400),
    ] {
        let packet = rig.request(body);
        eventually(&format!("{packet:?} is translated"), || {
            promote(&rig, &packet)?;
            is_translated(&rig, &packet)
        })?;
    }
    Ok(())
}

fn udp_without_a_checksum_gets_none(lab: &Lab) -> Result<()> {
    let rig = Rig::new(lab)?;
    let unchecked = |packet: &Packet| {
        let mut bytes = packet.bytes();
        bytes[26..28].fill(0);
        bytes
    };
    let packet = rig.request(Body::Udp(5));
    eventually("it is translated", || {
        promote(&rig, &packet)?;
        both_turn(
            &rig,
            &unchecked(&packet),
            &unchecked(&masqueraded(&rig, &packet)),
        )
    })
}

fn unusual_packets_of_a_promoted_flow_take_the_kernel_path(lab: &Lab) -> Result<()> {
    let rig = Rig::new(lab)?;
    let (datagram, segment) = (
        rig.request(Body::Udp(8)),
        rig.request(Body::tcp(ACK, 8, 901)),
    );
    let with = |control| rig.request(Body::tcp(control, 8, 901)).bytes();
    let error = datagram
        .between(rig.frontend, rig.client)
        .unreachable(rig.client.ip(), 100);
    for (what, usual, packet) in [
        ("a SYN", &segment, with(SYN)),
        ("a FIN", &segment, with(FIN | ACK)),
        ("a reset", &segment, with(RST)),
        (
            "a last hop",
            &datagram,
            Packet {
                hops: 1,
                ..datagram.clone()
            }
            .bytes(),
        ),
        (
            "options",
            &datagram,
            Packet {
                has_options: true,
                ..datagram.clone()
            }
            .bytes(),
        ),
        (
            "a fragment",
            &datagram,
            datagram.fragments(1, 8).swap_remove(0),
        ),
        ("too much", &datagram, rig.request(Body::Udp(1500)).bytes()),
        ("an error", &datagram, error.bytes()),
    ] {
        eventually("the flow is on the fast path", || {
            promote(&rig, usual)?;
            is_translated(&rig, usual)
        })?;
        rig.leaves_alone(&rig.inbound(&packet)).context(what)?;
    }
    Ok(())
}
