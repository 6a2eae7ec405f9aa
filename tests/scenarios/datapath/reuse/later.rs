//! What may happen to a flow that has reused a verdict, while conntrack does not know it.

use std::{
    io::{self, Write as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
};

use anyhow::{Context as _, Result, ensure};
use lab::{Lab, Machine, Protocol, Scenario, Service, Shape, TARGET_PORT, eventually};
use proxy_common::{node::Device, observe::Lease};
use socket2::{Domain, Socket, Type};

use super::{PATIENCE, Rule, isolate, open_reused, pods, reused_of, reused_socket};
use crate::{
    datapath::bytecode::packet::{Body, Packet},
    support::{
        echo::Echo,
        kernel::{entries, index_of, is_owned, put, settings},
        pair,
        traffic::{Held, check_all},
    },
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(reused_flows_go_on_in_conntrack),
        Scenario::new(half_closed_flow_goes_on_in_conntrack).in_one_family(),
        Scenario::new(port_of_a_flow_that_was_exported_half_closed_picks_anew).in_one_family(),
        Scenario::new(datagrams_for_a_pod_that_has_gone_face_the_firewall).in_one_family(),
        Scenario::new(service_flow_takes_nothing_from_a_reused_direct_one).in_one_family(),
        Scenario::new(reused_flow_outlives_fragments_out_of_order)
            .everyday_on(Shape::is_default)
            .spoils_cluster(),
        Scenario::new(reused_flow_outlives_its_agents_errors_fragments_and_a_small_mtu),
    ]
}

fn reused_flows_go_on_in_conntrack(lab: &Lab) -> Result<()> {
    let (client, backend) = pods(lab)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let _policy = isolate(lab, &client, &backend, TARGET_PORT)?;
    let open = |protocol| {
        open_reused(lab, protocol, || {
            Held::open(&client, protocol, web.cluster_ip()).map(|flow| (flow.first.peer, flow))
        })
    };
    let mut held = [open(Protocol::Tcp)?, open(Protocol::Udp)?];
    eventually("they are exported", || {
        if let Err(broken) = check_all(&mut held) {
            return Ok(Err(broken));
        }
        for (flow, node) in held.iter().flat_map(|flow| [(flow, 0), (flow, 1)]) {
            ensure!(
                !is_owned(lab.node(node), flow.protocol(), flow.first.peer)?,
                "one is not"
            );
        }
        Ok(Ok(()))
    })??;
    (0..200).try_for_each(|_| check_all(&mut held))
}

fn listen(lab: &Lab, backend: &Machine) -> Result<TcpListener> {
    backend.enter(|| {
        Ok(TcpListener::bind((
            backend.address(lab.family),
            pair::PORT,
        ))?)
    })
}

/// Opens a connection that reuses a verdict, has `close` end one of its directions, and waits until
/// conntrack has it. Returns the client's end and the backend's.
fn export_half_closed(
    lab: &Lab,
    (client, backend): (&Machine, &Machine),
    web: &Service,
    close: impl Fn(&[TcpStream; 2]) -> io::Result<()>,
) -> Result<[TcpStream; 2]> {
    pair::apply(lab, web)?;
    lab.settle()?;
    let server = listen(lab, backend)?;
    let ends = open_reused(lab, Protocol::Tcp, || {
        let near = client.enter(|| Ok(TcpStream::connect_timeout(&web.cluster_ip(), PATIENCE)?))?;
        let (far, source) = server.accept()?;
        let ends = [near, far];
        close(&ends)?;
        Ok((source, ends))
    })?;
    let source = ends[1].peer_addr()?;
    eventually("conntrack has it on both nodes", || {
        for node in &lab.nodes {
            let entry = node.run(&format!("conntrack -L -p tcp --sport {}", source.port()))?;
            ensure!(
                entry.contains("CLOSE_WAIT") && !is_owned(node, Protocol::Tcp, source)?,
                "{entry}"
            );
        }
        Ok(())
    })?;
    Ok(ends)
}

fn half_closed_flow_goes_on_in_conntrack(lab: &Lab) -> Result<()> {
    let (client, backend) = pods(lab)?;
    let web = lab.service("web").backends(&[&backend]);
    let _policy = isolate(lab, &client, &backend, pair::PORT)?;
    let [mut near, mut far] = export_half_closed(lab, (&client, &backend), &web, |[near, _]| {
        near.shutdown(Shutdown::Write)
    })?;
    far.write_all(b"late")?;
    drop(far);
    near.set_read_timeout(Some(PATIENCE))?;
    let answer = io::read_to_string(&mut near)?;
    ensure!(answer == "late", "the client got {answer:?}");
    Ok(())
}

fn port_of_a_flow_that_was_exported_half_closed_picks_anew(lab: &Lab) -> Result<()> {
    let ((client, old), new) = (pods(lab)?, lab.add_pod("new", 1)?);
    let web = lab.service("web").backends(&[&old]);
    let [near, mut far] = export_half_closed(lab, (&client, &old), &web, |[_, far]| {
        far.shutdown(Shutdown::Write)
    })?;
    let port = near.local_addr()?.port();
    drop(near);
    far.set_read_timeout(Some(PATIENCE))?;
    io::read_to_string(&mut far)?;
    old.fall_silent()?;
    let web = lab.publish(web.backends(&[&new]))?;
    let mut next = client.connect_from(port, web.cluster_ip())?;
    next.ask()?.answered_by(&new).map(drop)
}

/// Its address may pass to a pod that the client is barred from.
fn datagrams_for_a_pod_that_has_gone_face_the_firewall(lab: &Lab) -> Result<()> {
    let (client, backend) = pods(lab)?;
    let web = lab.service("web").backends(&[&backend]);
    let echo = Echo::behind(lab, &web, &backend)?;
    let socket = reused_socket(lab, &client, &echo, web.cluster_ip())?;
    let source = SocketAddr::new(client.address(lab.family), socket.local_addr()?.port());
    let link = index_of(lab.node(1), backend.link())?;
    backend.remove()?;
    eventually("the agent has noticed", || {
        let devices = entries::<u32, Device>(lab.node(1), "devices")?;
        ensure!(devices.iter().all(|&(index, _)| index != link));
        Ok(())
    })?;
    // Any new pod begins an epoch.
    let _next = lab.add_pod("next", 1)?;
    eventually("the record has gone", || {
        socket.send_to(b"who", web.cluster_ip())?;
        ensure!(!is_owned(lab.node(1), Protocol::Udp, source)?, "it has not");
        Ok(())
    })?;
    let entry = (lab.node(1)).run(&format!("conntrack -L -p udp --sport {}", source.port()))?;
    ensure!(
        !entry.contains("ASSURED"),
        "it counts as established: {entry}"
    );
    Ok(())
}

fn service_flow_takes_nothing_from_a_reused_direct_one(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let mut ports = 20_000..;
    let (port, mut direct) = eventually("a direct connection is owned", || {
        let to = backend.endpoint(lab.family);
        (0..3).try_for_each(|_| client.ask(Protocol::Tcp, to).map(drop))?;
        let port = ports.next().context("no port")?;
        let direct = client.connect_from(port, to)?;
        ensure!(
            is_owned(node, Protocol::Tcp, direct.local_address()?)?,
            "it is not"
        );
        Ok((port, direct))
    })?;
    let mut balanced = client.connect_from(port, web.cluster_ip())?;
    for _ in 0..100 {
        for connection in [&mut balanced, &mut direct] {
            connection.ask()?.answered_by(&backend)?;
        }
    }
    Ok(())
}

/// The kernel has the last fragment before anybody can tell its flow.
fn reused_flow_outlives_fragments_out_of_order(lab: &Lab) -> Result<()> {
    const SIZE: usize = 3000;
    let (client, backend) = pods(lab)?;
    let web = lab.service("web").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &web, &backend)?, web.cluster_ip());
    let address = echo.0.local_addr()?;
    let _policy = isolate(lab, &client, &backend, address.port())?;
    let socket = reused_socket(lab, &client, &echo, to)?;
    let source = SocketAddr::new(client.address(lab.family), socket.local_addr()?.port());

    let wire = backend.enter(|| {
        let raw = socket2::Protocol::from(nix::libc::IPPROTO_RAW);
        Ok(Socket::new(
            Domain::for_address(source),
            Type::RAW,
            Some(raw),
        )?)
    })?;
    let answer = Packet::new(address, source, Body::Udp(SIZE));
    for fragment in answer.fragments(7, 1200).iter().rev() {
        wire.send_to(fragment, &SocketAddr::new(source.ip(), 0).into())?;
    }
    let got = socket.recv_from(&mut [0; 2 * SIZE]).context("no answer")?;
    ensure!(got == (SIZE, to), "the client got {got:?}");
    ensure!(
        echo.trip(&socket, to, SIZE)? == source,
        "the flow has moved"
    );
    Ok(())
}

/// No agent could export the flows, so the programs must cope.
fn reused_flow_outlives_its_agents_errors_fragments_and_a_small_mtu(lab: &Lab) -> Result<()> {
    let (client, backend) = pods(lab)?;
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let logs = lab.service("logs").backends(&[&backend]);
    let (echo, to) = (Echo::behind(lab, &logs, &backend)?, logs.cluster_ip());
    let address = echo.0.local_addr()?;
    let _policy = [
        isolate(lab, &client, &backend, address.port())?,
        both_accept(lab, &format!("-p tcp -s {}", client.address(lab.family)))?,
    ];
    let socket = reused_socket(lab, &client, &echo, to)?;
    let mut connection = open_reused(lab, Protocol::Tcp, || {
        let mut connection = client.connect(web.cluster_ip())?;
        Ok((connection.ask()?.answer()?.peer, connection))
    })?;
    (0..2).try_for_each(|node| lab.node(node).agent.kill())?;
    let source = echo.trip(&socket, to, 4000)?;
    ensure!(
        source.ip() == client.address(lab.family),
        "fragments came from {source}"
    );

    let echo = echo.refuse_once(&backend, &socket, to)?;

    let (far, link) = (lab.node(1), backend.link());
    far.ip(&format!(
        "route replace {} dev {link} mtu lock 1280",
        address.ip()
    ))?;
    for (node, pod) in [(lab.node(0), &client), (far, &backend)] {
        node.ip(&format!("neighbour flush dev {}", pod.link()))?;
        // A new epoch has the programs ask the FIB again, as they do every few seconds.
        let mut settings = settings(node)?;
        settings.epochs.routes += 1;
        put(node, "settings", &0_u32, &settings)?;
    }
    ensure!(echo.trip(&socket, to, 1)? == source, "the flow has moved");
    connection.upload(1 << 20)?.answered_by(&backend)?;
    for node in 0..2 {
        ensure!(
            is_owned(lab.node(node), Protocol::Udp, source)?,
            "conntrack has it"
        );
    }
    eventually("no verdict is reused without an agent", || {
        let reused = reused_of(lab, &client, Protocol::Tcp, web.cluster_ip())?;
        ensure!(reused == 0, "{reused} are");
        Ok(())
    })?;
    // The agents' leases would lapse within seconds.
    for node in &lab.nodes {
        let mut settings = settings(node)?;
        settings.lease = Lease::default();
        put(node, "settings", &0_u32, &settings)?;
    }
    ensure!(echo.trip(&socket, to, 1)? == source, "the flow has moved");
    Ok(())
}

fn both_accept<'a>(lab: &'a Lab, matched: &str) -> Result<Vec<Rule<'a>>> {
    let rule = format!("FORWARD {matched} -m conntrack --ctstate NEW -j ACCEPT");
    (0..2)
        .map(|node| Rule::add(lab, lab.node(node), &rule))
        .collect()
}
