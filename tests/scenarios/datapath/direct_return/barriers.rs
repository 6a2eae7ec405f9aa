//! Direct server return opens nothing that a firewall or the source ranges close.

use std::{
    net::{SocketAddr, UdpSocket},
    os::fd::AsRawFd,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Shape, eventually};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{setsockopt, sockopt},
};
use proxy_common::net::Address;
use serde_json::json;

use super::{DSR_PORT, dsr_header, far_backend, send_relayed_syn};
use crate::{
    datapath::bytecode::packet::{Body, Packet},
    support::{
        direct_return::{direct, published, sees_client},
        echo::{self, Echo},
        kernel::entries,
    },
};

pub fn scenarios() -> Vec<Scenario> {
    /// That includes kube-proxy, as the reference.
    fn below_all(shape: Shape) -> bool {
        shape.keeps_netfilter()
            && (shape.network == Network::Routed || shape.proxy == Proxy::SLUICE)
    }
    vec![
        Scenario::new(first_nodes_firewall_judges_every_connection)
            .only(below_all)
            .everyday_on(Shape::is_default),
        Scenario::new(source_ranges_bar_clients_and_pods_that_send_the_header)
            .only(below_all)
            .everyday_on(Shape::is_default),
        Scenario::new(only_nodes_are_unwrapped_and_only_for_local_backends)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
    ]
}

fn first_nodes_firewall_judges_every_connection(lab: &Lab) -> Result<()> {
    const PORT: u16 = 20_001;
    let (client, node, (backend, _, to)) = (&lab.outside_client, lab.node(0), far_backend(lab)?);
    let nft = |script: &str| node.output(Command::new("nft").args(["-f", "-"]), script);
    let ip = lab.family.pick("ip", "ip6");
    let mut held = client.connect(to)?;
    sees_client(lab, held.ask()?.answered_by(&backend)?.peer)?;
    let is_sluice = lab.shape.is_sluice();
    let relayed = || is_sluice.then(|| node.counter("relayed")).transpose();
    if is_sluice {
        send_relayed_syn(lab, held.local_address()?, to)?;
    }
    client.connect_from(PORT, to)?.reset()?;

    for (hook, rule) in [
        (
            "prerouting priority -150",
            format!("{ip} daddr {}", to.ip()),
        ),
        (
            "forward priority 0",
            format!("ct original {ip} daddr {}", to.ip()),
        ),
    ] {
        nft(&format!(
            "table inet wall {{ chain wall {{ type filter hook {hook}; {rule} ct state new counter drop; }}; }}"
        ))?;
        let before = relayed()?;
        // Under kube-proxy, conntrack takes it for a part of that connection.
        if is_sluice {
            let syn = Packet::new(held.local_address()?, to, Body::tcp(super::SYN, 7, 0));
            super::deliver(lab, node, &syn.bytes())?;
            eventually("the SYN on an open connection's port is dropped", || {
                ensure!(
                    !nft("list table inet wall")?.contains("packets 0 "),
                    "it is not"
                );
                Ok(())
            })?;
        }
        for protocol in Protocol::BOTH {
            client.glance(protocol, to)?.is(&Outcome::TimedOut)?;
        }
        let reused = lab::Flow {
            protocol: Protocol::Tcp,
            from_port: PORT,
            to,
        };
        client.volley(&[reused], std::time::Duration::from_millis(100))?;
        ensure!(relayed()? == before, "a packet got past {hook}");
        nft("delete table inet wall")?;
    }
    held.ask()?.answered_by(&backend).map(drop)
}

/// Has the socket send as a node does, with no checksum.
fn unchecked(socket: UdpSocket) -> Result<UdpSocket> {
    const UDP_NO_CHECK6_TX: libc::c_int = 101;
    let (level, option) = if socket.local_addr()?.is_ipv4() {
        (libc::SOL_SOCKET, libc::SO_NO_CHECK)
    } else {
        (libc::IPPROTO_UDP, UDP_NO_CHECK6_TX)
    };
    let on: libc::c_int = 1;
    // SAFETY: Both options take an `int`, which has four bytes and outlives the call.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4)
    })?;
    Ok(socket)
}

fn encapsulated(client: SocketAddr, to: SocketAddr, backend: SocketAddr) -> Vec<u8> {
    [
        dsr_header(backend, [1, 0]),
        Packet::new(client, to, Body::Udp(3)).bytes(),
    ]
    .concat()
}

fn source_ranges_bar_clients_and_pods_that_send_the_header(lab: &Lab) -> Result<()> {
    let (backend, pod) = (lab.add_pod("backend", 1)?, lab.add_pod("barred", 0)?);
    let allowed = lab.outside_client.address(lab.family);
    let range = format!("{allowed}/{}", lab.family.pick(32, 128));
    let (web, to) = published(
        lab,
        direct(lab, &backend).with("loadBalancerSourceRanges", json!([range])),
    )?;
    for barred in [&lab.outside_server, &*pod] {
        for protocol in Protocol::BOTH {
            barred.glance(protocol, to)?.is(&Outcome::TimedOut)?;
        }
    }

    let echo = Echo::behind(lab, &web, &backend)?;
    let forged = encapsulated((allowed, 20_002).into(), to, echo.0.local_addr()?);
    let far_node = (lab.node(1).address(lab.family), DSR_PORT);
    echo::client(lab, &pod)?.send_to(&forged, far_node)?;
    unchecked(echo::client(lab, &pod)?)?.send_to(&forged, far_node)?;
    // Netfilter sees such a batch as one datagram, which begins with the zeros.
    let batch = echo::client(lab, &pod)?;
    setsockopt(&batch, sockopt::UdpGsoSegment, &forged.len().try_into()?)?;
    batch.send_to(&[vec![0; forged.len()], forged].concat(), far_node)?;

    let arrived = echo.0.recv_from(&mut [0; 99]);
    ensure!(arrived.is_err(), "the pod got in: {arrived:?}");
    let client = echo::client(lab, &lab.outside_client)?;
    for socket in [&client, &echo.0] {
        socket.set_read_timeout(Some(super::PATIENCE))?;
    }
    sees_client(lab, echo.trip(&client, to, 10)?)
}

fn only_nodes_are_unwrapped_and_only_for_local_backends(lab: &Lab) -> Result<()> {
    let (backend, web, to) = far_backend(lab)?;
    let elsewhere = lab.add_pod("elsewhere", 0)?;
    lab.apply(&web.clone().backends(&[&backend, &elsewhere]))?;
    let plain = lab.publish(lab.service("plain").exposed().backends(&[&backend]))?;
    let (node, sender): (_, &Machine) = (lab.node(1), &lab.outside_server);
    let is_answered = |to, backend: SocketAddr| -> Result<bool> {
        let client = echo::client(lab, &lab.outside_client)?;
        let from = (
            lab.outside_client.address(lab.family),
            client.local_addr()?.port(),
        );
        let far_node = (node.address(lab.family), DSR_PORT);
        unchecked(echo::client(lab, sender)?)?
            .send_to(&encapsulated(from.into(), to, backend), far_node)?;
        Ok(client.recv(&mut [0; 99]).is_ok())
    };
    let here = backend.endpoint(lab.family);
    ensure!(!is_answered(to, here)?, "a stranger is trusted");

    // An address is trusted while a Node has it, and is an ordinary host's afterwards.
    let mut departing = node.object();
    departing["metadata"]["name"] = "departing".into();
    departing["status"]["addresses"] =
        json!([{ "type": "InternalIP", "address": sender.address(lab.family) }]);
    lab.apply_object(&departing)?;
    eventually("it is trusted", || {
        is_answered(to, here)?.then_some(()).context("no answer")
    })?;

    let before = node.counter("bad_relay")?;
    for (what, to, backend) in [
        (
            "a Service without it",
            plain.at(Frontend::LoadBalancer),
            here,
        ),
        ("a backend elsewhere", to, elsewhere.endpoint(lab.family)),
        ("no backend", to, node.endpoint(lab.family)),
    ] {
        ensure!(!is_answered(to, backend)?, "one for {what} was taken");
    }
    let refused = node.counter("bad_relay")? - before;
    ensure!(refused == 3, "{refused} were counted");

    let before = entries::<Address, u8>(node, "nodes")?.len();
    lab.delete_object(&departing)?;
    eventually("it has left the map", || {
        ensure!(entries::<Address, u8>(node, "nodes")?.len() < before);
        Ok(())
    })?;
    ensure!(!is_answered(to, here)?, "a departed node is trusted");
    backend.reaches(sender.endpoint(lab.family), sender)
}
