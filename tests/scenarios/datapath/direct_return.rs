//! Direct server return. The router sends to the first node, and the backend is on the second.

mod barriers;
mod offloads;

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Frontend, Lab, Machine, Network, Outcome, Pod, Protocol, Proxy, Scenario, Service, Shape,
    address::{GATEWAY, NODES},
    eventually,
};
use proxy_common::net::Address;
use socket2::SockRef;

use crate::{
    datapath::bytecode::packet::{Body, Packet, SYN, frame},
    support::{
        direct_return::{direct, published, sees_client},
        echo::{self, Echo},
    },
};

pub const DSR_PORT: u16 = 20942;
const PATIENCE: Duration = Duration::from_secs(5);

pub fn scenarios() -> Vec<Scenario> {
    fn everywhere(shape: Shape) -> bool {
        shape.is_sluice() && (shape.network == Network::Routed || shape.proxy == Proxy::SLUICE)
    }
    fn in_tc_and_xdp(shape: Shape) -> bool {
        shape.network == Network::Routed
            && matches!(shape.proxy, Proxy::SLUICE | Proxy::SLUICE_WITH_XDP)
    }
    let own = vec![
        Scenario::new(backend_sees_the_client_and_answers_it_directly).only(everywhere),
        Scenario::new(repeated_syn_goes_to_the_same_backend)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
        Scenario::new(first_node_knows_when_a_connection_opens_and_ends)
            .only(in_tc_and_xdp)
            .everyday_on(in_tc_and_xdp),
        Scenario::new(commands_tell_of_direct_return)
            .only(Shape::is_default)
            .in_one_family(),
        Scenario::new(policy_on_the_backends_node_applies)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
        Scenario::new(relayed_udp_heals_and_takes_fragments)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
        Scenario::new(errors_reach_the_backend_across_subnets)
            .only(Shape::is_default)
            .spoils_cluster()
            .everyday_on(Shape::is_default),
        Scenario::new(maglev_connection_survives_a_move_and_the_first_nodes_loss)
            .only(in_tc_and_xdp)
            .everyday_on(in_tc_and_xdp),
        Scenario::new(moved_connection_waits_until_its_backends_node_is_known)
            .only(Shape::is_default)
            .everyday_on(Shape::is_default),
    ];
    [own, barriers::scenarios(), offloads::scenarios()].concat()
}

fn far_backend(lab: &Lab) -> Result<(Pod, Service, SocketAddr)> {
    let backend = lab.add_pod("backend", 1)?;
    let (web, to) = published(lab, direct(lab, &backend))?;
    Ok((backend, web, to))
}

fn backend_sees_the_client_and_answers_it_directly(lab: &Lab) -> Result<()> {
    const SIZE: usize = 1 << 20;
    let (client, (backend, web, to)) = (&lab.outside_client, far_backend(lab)?);
    for to in [to, web.at(Frontend::ExternalIp)] {
        for protocol in Protocol::BOTH {
            sees_client(lab, client.ask(protocol, to)?.peer)?;
        }
    }
    client.reaches(web.at(Frontend::NodePort(0)), &backend)?;
    lab.add_pod("pod", 0)?.reaches(to, &backend)?;

    let mut connection = client.connect(to)?;
    connection.upload(SIZE)?.answered_by(&backend)?;
    let port = lab.router.port(lab.node(0));
    let carried = || -> Result<usize> {
        let sent = format!("cat /sys/class/net/{port}/statistics/tx_bytes");
        Ok(lab.router.run(&sent)?.trim().parse()?)
    };
    let before = carried()?;
    connection.download(SIZE)?.answered_by(&backend)?;
    let carried = carried()? - before;
    ensure!(carried < SIZE / 5, "the first node got {carried} bytes");
    connection.close()?;

    let near = lab.add_pod("near", 0)?;
    lab.publish(web.backends(&[&near]))?;
    sees_client(
        lab,
        client.dial(Protocol::Tcp, to)?.answered_by(&near)?.peer,
    )
}

fn first_node_knows_when_a_connection_opens_and_ends(lab: &Lab) -> Result<()> {
    let (backend, web, to) = far_backend(lab)?;
    let state_is = |client: SocketAddr, state: &str| {
        eventually(&format!("the flow is {state}"), || {
            let flows = lab.node(0).sluice_json("flows --protocol tcp")?;
            let mut flows = flows.as_array().into_iter().flatten();
            let flow = flows.find(|flow| flow["client"] == client.to_string());
            ensure!(flow.context("no flow")?["state"] == state, "{flow:?}");
            Ok(())
        })
    };
    let connection = lab.outside_client.connect(to)?;
    let client = connection.local_address()?;
    state_is(client, "open")?;
    connection.close()?;
    state_is(client, "closed")?;

    let resetter = Resetter::behind(lab, &web, &backend)?;
    let connection = lab.outside_client.connect(to)?;
    let client = connection.local_address()?;
    state_is(client, "open")?;
    resetter.reset_next()?;
    state_is(client, "closed").context("after the backend's reset")
}

/// A backend that resets its connections.
pub struct Resetter(TcpListener);

impl Resetter {
    pub fn behind(lab: &Lab, service: &Service, backend: &Machine) -> Result<Self> {
        const PORT: u16 = 9;
        let address = (backend.address(lab.family), PORT);
        let listener = backend.enter(|| Ok(TcpListener::bind(address)?))?;
        SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
        echo::publish_with_target_port(lab, service, PORT)?;
        Ok(Self(listener))
    }

    pub fn accept(&self) -> Result<(TcpStream, SocketAddr)> {
        Ok(self.0.accept()?)
    }

    /// Returns the source that the backend saw.
    pub fn reset_next(&self) -> Result<SocketAddr> {
        let (stream, peer) = self.accept()?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        Ok(peer)
    }
}

/// Such a SYN passes netfilter, which by itself would give every second one to the near backend.
fn repeated_syn_goes_to_the_same_backend(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let web = direct(lab, &far).backends(&[&near, &far]);
    let (_, to) = published(lab, web.annotated("sluice/algorithm", "round-robin"))?;
    let mut relayed = 0;
    for _ in 0..4 {
        let mut connection = lab.outside_client.connect(to)?;
        if connection.ask()?.answered_by(&far).is_err() {
            continue;
        }
        relayed += 1;
        let client = connection.local_address()?;
        let is_forgotten = || {
            let listed = lab.node(0).run(&format!(
                "conntrack -L -f {} -p tcp --sport {}",
                lab.family.pick("ipv4", "ipv6"),
                client.port()
            ))?;
            ensure!(!listed.contains(&format!("dst={} ", to.ip())), "{listed}");
            Ok(())
        };
        for _ in 0..2 {
            eventually("the last SYN has left conntrack", is_forgotten)?;
            send_relayed_syn(lab, client, to)?;
        }
        connection.ask()?.answered_by(&far)?;
    }
    ensure!(relayed > 0, "no connection was relayed");
    Ok(())
}

fn send_relayed_syn(lab: &Lab, client: SocketAddr, to: SocketAddr) -> Result<()> {
    let (node, syn) = (lab.node(0), Packet::new(client, to, Body::tcp(SYN, 7, 0)));
    let before = node.counter("relayed")?;
    deliver(lab, node, &syn.bytes())?;
    eventually("the SYN is relayed", || {
        ensure!(node.counter("relayed")? > before, "it is not");
        Ok(())
    })
}

/// Has the router put an IP packet on the wire to `node`.
pub fn deliver(lab: &Lab, node: &Machine, packet: &[u8]) -> Result<()> {
    let wire = lab.router.packet_socket(lab.router.port(node))?;
    wire.send(&frame(lab.family, node, &lab.router, packet))?;
    Ok(())
}

fn commands_tell_of_direct_return(lab: &Lab) -> Result<()> {
    let (_backend, _, to) = far_backend(lab)?;
    let client = lab.outside_client.address(lab.family);
    lab.outside_client.ask(Protocol::Udp, to)?;
    let home = lab.node(1).address(lab.family).to_string();
    let flows = format!("flows --address {}", to.ip());
    for (node, command, word) in [
        (0, "services".to_owned(), "dsr"),
        (0, flows.clone(), "relayed"),
        (1, flows, "unwrapped"),
        (0, format!("explain {to} --from {client}"), &home),
        (0, "preflight".to_owned(), "20942"),
    ] {
        let output = lab.node(node).sluice(&command)?;
        ensure!(output.contains(word), "`{command}` has no {word}: {output}");
    }
    Ok(())
}

fn policy_on_the_backends_node_applies(lab: &Lab) -> Result<()> {
    let (client, (backend, _, to)) = (&lab.outside_client, far_backend(lab)?);
    let firewall = |action, node: usize| {
        let (iptables, client) = (lab.family.iptables(), client.address(lab.family));
        lab.node(node)
            .run(&format!("{iptables} {action} FORWARD -s {client} -j DROP"))
    };
    firewall("-I", 1)?;
    for protocol in Protocol::BOTH {
        client.glance(protocol, to)?.is(&Outcome::TimedOut)?;
    }
    firewall("-D", 1)?;
    client.reaches(to, &backend)
}

fn relayed_udp_heals_and_takes_fragments(lab: &Lab) -> Result<()> {
    let (_old, web, to) = far_backend(lab)?;
    let client = echo::client(lab, &lab.outside_client)?;
    client.send_to(b"who", to)?;
    eventually("the old backend answers", || Ok(client.recv(&mut [0; 99])?))?;

    let new = lab.add_pod("new", 1)?;
    let echo = Echo::behind(lab, &web.backends(&[&new]), &new)?;
    echo::be_patient(&[&client, &echo.0])?;
    sees_client(lab, echo.trip(&client, to, 10)?)?;
    // One datagram is spent on learning that the encapsulation needs room.
    eventually("4 kB are echoed", || echo.trip(&client, to, 4000)).map(drop)
}

/// The router's "too big" goes to the frontend, and so to the first node.
fn errors_reach_the_backend_across_subnets(lab: &Lab) -> Result<()> {
    let (client, gateway) = (&lab.outside_client, NODES.host(GATEWAY).get(lab.family));
    for (from, to) in [(0, 1), (1, 0)] {
        let other = lab.node(to).address(lab.family);
        lab.node(from)
            .ip(&format!("route add {other} via {gateway}"))?;
    }
    let (address, port) = (client.address(lab.family), lab.router.port(client));
    lab.router
        .ip(&format!("route add {address} dev {port} mtu lock 1280"))?;

    let (backend, _, to) = far_backend(lab)?;
    let answer = client
        .connect(to)?
        .download(1 << 20)?
        .answered_by(&backend)?;
    sees_client(lab, answer.peer)
}

fn route_by(lab: &Lab, to: SocketAddr, node: usize) -> Result<()> {
    let next_hop = lab.node(node).address(lab.family);
    lab.router
        .ip(&format!("route replace {} via {next_hop}", to.ip()))
}

fn maglev_connection_survives_a_move_and_the_first_nodes_loss(lab: &Lab) -> Result<()> {
    let (a, b) = (lab.add_pod("a", 0)?, lab.add_pod("b", 1)?);
    let web = direct(lab, &a).backends(&[&a, &b]);
    let (_, to) = published(lab, web.annotated("sluice/algorithm", "maglev"))?;
    let route_by = |node| route_by(lab, to, node);
    let open = || -> Result<Vec<_>> {
        let open = |_| {
            let mut connection = lab.outside_client.connect(to)?;
            Ok((connection.ask()?, connection))
        };
        (0..24).map(open).collect()
    };
    let all_go_on = |held: &mut [(Outcome, lab::Connection)]| {
        held.iter_mut()
            .try_for_each(|(before, connection)| connection.ask()?.is(before))
    };

    route_by(1)?;
    let mut held = open()?;
    route_by(0)?;
    all_go_on(&mut held).context("by a node that has never seen them")?;
    held.extend(open()?);
    held.retain(|(before, _)| before.clone().answered_by(&b).is_ok());

    let port = lab.router.port(lab.node(0));
    lab.router.ip(&format!("link set {port} nomaster"))?;
    route_by(1)?;
    all_go_on(&mut held).context("with the first node gone")?;
    lab.router.ip(&format!(
        "link set {port} master lan\nroute delete {}",
        to.ip()
    ))
}

/// As on a node that has just joined, and has yet to list the others.
fn moved_connection_waits_until_its_backends_node_is_known(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 1)?;
    let web = direct(lab, &backend).annotated("sluice/algorithm", "maglev");
    let (web, to) = published(lab, web)?;
    route_by(lab, to, 1)?;
    let mut connection = lab.outside_client.connect(to)?;
    let before = connection.ask()?;

    let mut slice = web.slice(lab.family);
    slice["endpoints"][0]["nodeName"] = "unlisted".into();
    lab.apply_object(&slice)?;
    lab.settle()?;
    route_by(lab, to, 0)?;
    let dropped = lab.node(0).counter("no_route")?;
    connection.send("who")?;
    eventually("the request is dropped", || {
        ensure!(lab.node(0).counter("no_route")? > dropped);
        Ok(())
    })?;
    lab.apply(&web)?;
    eventually("it is sent again", || connection.receive()?.is(&before))?;
    lab.router.ip(&format!("route delete {}", to.ip()))
}

/// What follows the outer UDP header.
pub fn dsr_header(backend: SocketAddr, sent: [u8; 2]) -> Vec<u8> {
    let address = Address::from(backend.ip()).octets;
    [
        &b"Sl\x01\x00"[..],
        &sent,
        &backend.port().to_be_bytes(),
        &address,
    ]
    .concat()
}
