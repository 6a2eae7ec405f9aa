//! One tuple has one owner, between the programs and conntrack.

use std::{
    collections::{BTreeMap, BTreeSet},
    hint::spin_loop,
    io::Read,
    net::{SocketAddr, TcpStream, UdpSocket},
    sync::{
        Barrier,
        atomic::{AtomicU32, Ordering},
    },
    thread,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Frontend, GREETING_PORT, Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Server,
    Shape, eventually,
};

use super::{
    PATIENCE,
    owned::{await_ownership, open_owned, under_all},
    restart_with,
};
use crate::{
    datapath::reuse::await_reuse,
    support::{
        echo::{self, publish_with_target_port},
        kernel::is_owned,
        traffic::Held,
    },
};

/// Leaves the programs 128 source ports. Netfilter still has them all.
const FEW_PORTS: &str = "--last-source-port=1151";

pub fn scenarios() -> Vec<Scenario> {
    fn both_levels(shape: Shape) -> bool {
        matches!(shape.proxy, Proxy::SLUICE | Proxy::SLUICE_ALL)
    }
    fn with_records(shape: Shape) -> bool {
        shape.network == Network::Routed && under_all(shape)
            || shape.network == Network::Bridge { netfilter: false } && shape.proxy == Proxy::SLUICE
    }
    fn with_the_reference(shape: Shape) -> bool {
        with_records(shape)
            || shape.network == Network::Routed
                && matches!(shape.proxy, Proxy::SLUICE | Proxy::NFTABLES)
    }
    let on_one_node = |it: Scenario| it.on_manifests().only(under_all).everyday_on(under_all);
    vec![
        Scenario::new(idle_direct_connections_keep_their_tuples)
            .on_manifests()
            .only(both_levels)
            .everyday_on(under_all),
        Scenario::new(idle_direct_connections_outlast_eight_thousand_others)
            .on_manifests()
            .only(both_levels)
            .long(),
        Scenario::new(first_datagrams_of_two_threads_are_both_answered)
            .only(with_the_reference)
            .everyday_on(with_records),
        on_one_node(Scenario::new(masquerade_avoids_ports_in_time_wait)),
        on_one_node(Scenario::new(masquerade_finds_a_port_while_few_are_free)),
        on_one_node(Scenario::new(clashing_flows_find_the_last_free_ports).long()),
        on_one_node(Scenario::new(
            kernel_path_flow_takes_nothing_from_an_owned_one,
        )),
    ]
}

fn idle_direct_connections_keep_their_tuples(lab: &Lab) -> Result<()> {
    idle_direct_connections_outlast(lab, 200)
}

fn idle_direct_connections_outlast_eight_thousand_others(lab: &Lab) -> Result<()> {
    idle_direct_connections_outlast(lab, 8000)
}

/// Every fourth of the Service's connections comes from the port of a direct one.
fn idle_direct_connections_outlast(lab: &Lab, connections: usize) -> Result<()> {
    const PORTS: std::ops::Range<u16> = 20_000..20_200;
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let mut idle = Vec::new();
    let mut open_direct = |skipped| {
        PORTS.skip(skipped).step_by(8).try_for_each(|port| {
            let mut connection = client.connect_from(port, backend.endpoint(lab.family))?;
            idle.push((connection.ask()?, connection));
            anyhow::Ok(())
        })
    };
    node.agent.stop()?;
    node.sluice("cleanup")?;
    open_direct(0)?;
    node.agent.start()?;
    open_direct(4)?;
    let to = lab
        .publish(lab.service("web").backends(&[&backend]))?
        .cluster_ip();
    await_ownership(lab, &client, to)?;
    let is_policy = lab.shape.proxy == Proxy::SLUICE;
    if is_policy {
        await_reuse(lab, &client, Protocol::Tcp, to)?;
    }

    let reused_before = node.counter("flows_reused")?;
    for port in PORTS.cycle().take(connections) {
        let mut connection = client.connect_from(port, to)?;
        connection
            .ask()?
            .answered_by(&backend)
            .with_context(|| format!("from port {port}"))?;
        connection.reset()?;
    }
    let reused = node.counter("flows_reused")? - reused_before;
    ensure!(!is_policy || reused > 0, "all took the kernel path");
    idle.iter_mut()
        .try_for_each(|(before, connection)| connection.ask()?.is(before))
}

/// As a resolver does, which asks for A and AAAA from one socket.
fn first_datagrams_of_two_threads_are_both_answered(lab: &Lab) -> Result<()> {
    let (pod, a, b) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("a", 0)?,
        lab.add_pod("b", 0)?,
    );
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&a, &b]))?;
    await_ownership(lab, &pod, dns.cluster_ip())?;
    ask_in_pairs(lab, &lab.outside_client, dns.at(Frontend::NodePort(0)))?;
    ask_in_pairs(lab, &pod, dns.cluster_ip())
}

fn ask_in_pairs(lab: &Lab, client: &Machine, to: SocketAddr) -> Result<()> {
    const FLOWS: u32 = 200;
    /// A thread that has its CPU to itself meets the other within so many turns.
    const MOST_SPINS: u32 = 20_000;
    let sockets = (0..FLOWS)
        .map(|_| echo::client(lab, client))
        .collect::<Result<Vec<_>>>()?;
    let (barrier, arrivals) = (Barrier::new(2), AtomicU32::new(0));
    let send_all = || {
        let send = |(round, socket): (u32, &UdpSocket)| {
            barrier.wait();
            arrivals.fetch_add(1, Ordering::SeqCst);
            (0..MOST_SPINS)
                .take_while(|_| arrivals.load(Ordering::SeqCst) < 2 * round)
                .for_each(|_| spin_loop());
            socket.send_to(b"who", to).is_ok()
        };
        (1..)
            .zip(&sockets)
            .map(send)
            .filter(|is_sent| !is_sent)
            .count()
    };
    let unsent = thread::scope(|scope| {
        let other = scope.spawn(send_all);
        send_all() + other.join().expect("sending never panics")
    });
    ensure!(unsent == 0, "{unsent} datagrams were not sent");
    for socket in sockets.iter().flat_map(|socket| [socket; 2]) {
        socket.set_read_timeout(Some(PATIENCE))?;
        let (_, source) = socket
            .recv_from(&mut [0; 99])
            .with_context(|| format!("an answer from {to}"))?;
        ensure!(source == to, "an answer came from {source}");
    }
    Ok(())
}

/// The greeter closes first, so it holds each tuple in TIME-WAIT.
fn masquerade_avoids_ports_in_time_wait(lab: &Lab) -> Result<()> {
    const CONNECTIONS: usize = 100;
    let (client, server) = (&lab.outside_client, &lab.outside_server);
    let web = lab.service("web").exposed().backends(&[server]);
    let to = web.at(Frontend::NodePort(0));
    let _greeter = server.enter(|| Server::greeter("server", server.addresses()))?;
    publish_with_target_port(lab, &web, GREETING_PORT)?;
    restart_with(lab, FEW_PORTS)?;
    await_ownership(lab, client, to)?;

    let source_port = |_| {
        let (mut stream, mut greeting) =
            (TcpStream::connect_timeout(&to, PATIENCE)?, String::new());
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.read_to_string(&mut greeting)?;
        Ok(greeting
            .trim()
            .rsplit(':')
            .next()
            .context("no port")?
            .parse::<u16>()?)
    };
    let ports: BTreeSet<_> = client.enter(|| (0..CONNECTIONS).map(source_port).collect())?;
    ensure!(
        ports.len() == CONNECTIONS,
        "only {} ports were used",
        ports.len()
    );
    let by_the_programs = ports.range(..=1151).count();
    ensure!(
        by_the_programs > CONNECTIONS / 2,
        "the programs opened only {by_the_programs}"
    );
    lab.node(0).agent.kill()
}

/// The programs fill their 128 ports as far as a few attempts allow, and netfilter finds the rest.
fn masquerade_finds_a_port_while_few_are_free(lab: &Lab) -> Result<()> {
    const FLOWS: usize = 120;
    let (client, server) = (&lab.outside_client, &lab.outside_server);
    let web = lab.service("web").exposed().backends(&[server]);
    let (echo, to) = (
        echo::Echo::behind(lab, &web, server)?,
        web.at(Frontend::NodePort(0)),
    );
    restart_with(lab, FEW_PORTS)?;
    await_ownership(lab, client, to)?;
    while echo.0.recv(&mut [0; 9]).is_ok() {}

    let mut flows = BTreeMap::new();
    for _ in 0..FLOWS {
        let socket = echo::client(lab, client)?;
        echo::be_patient(&[&socket, &echo.0])?;
        // A flow of three exchanges gives its port to no other.
        (0..2).try_for_each(|_| echo.trip(&socket, to, 1).map(drop))?;
        flows.insert(echo.trip(&socket, to, 1)?, socket);
    }
    ensure!(
        flows.len() == FLOWS,
        "only {} sources were used",
        flows.len()
    );
    let by_the_programs = flows.keys().filter(|source| source.port() <= 1151).count();
    ensure!(
        by_the_programs > 90,
        "the programs opened only {by_the_programs}"
    );
    for (source, socket) in &flows {
        ensure!(echo.trip(socket, to, 1)? == *source, "{source} has moved");
    }
    lab.node(0).agent.kill()
}

/// The host's own flows come from the ports of masqueraded ones, and fill the range to 94%.
fn clashing_flows_find_the_last_free_ports(lab: &Lab) -> Result<()> {
    const PAIRS: usize = 60;
    let (node, client, server) = (lab.node(0), &lab.outside_client, &lab.outside_server);
    let web = lab.service("web").exposed().backends(&[server]);
    // The port is this test's own, so that no earlier flow has a tuple of the range.
    let (echo, to) = (
        echo::Echo::on_port(lab, &web, server, 17)?,
        web.at(Frontend::NodePort(0)),
    );
    restart_with(lab, FEW_PORTS)?;
    await_ownership(lab, client, to)?;
    node.agent.kill()?;
    while echo.0.recv(&mut [0; 9]).is_ok() {}
    echo.0.set_read_timeout(Some(PATIENCE))?;

    let open = |socket: UdpSocket, to| {
        socket.set_read_timeout(Some(PATIENCE))?;
        anyhow::Ok((echo.trip(&socket, to, 1)?, socket, to))
    };
    let mut flows = (0..PAIRS)
        .map(|_| open(echo::client(lab, client)?, to))
        .collect::<Result<Vec<_>>>()?;
    let taken: Vec<_> = flows
        .iter()
        .map(|flow| flow.0)
        .filter(|source| source.port() <= 1151)
        .collect();
    ensure!(
        taken.len() > PAIRS / 2,
        "the programs opened only {}",
        taken.len()
    );
    for source in taken {
        let socket = node.enter(|| Ok(UdpSocket::bind(source)?))?;
        flows.push(
            open(socket, echo.0.local_addr()?).with_context(|| format!("flow {}", flows.len()))?,
        );
    }
    let sources: BTreeSet<_> = flows.iter().map(|flow| flow.0).collect();
    ensure!(sources.len() == flows.len(), "flows share a source");
    for (source, socket, to) in &flows {
        ensure!(
            echo.trip(socket, *to, 1)? == *source,
            "{source} has changed"
        );
    }
    Ok(())
}

fn kernel_path_flow_takes_nothing_from_an_owned_one(lab: &Lab) -> Result<()> {
    let (node, client, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("backend", 0)?,
    );
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let (to, direct) = (web.cluster_ip(), backend.endpoint(lab.family));
    await_ownership(lab, &client, to)?;
    node.agent.kill()?;
    let mut ports = 20_000..;
    let (mut connection, first) = open_owned(node, Protocol::Tcp, || {
        let mut connection = client.connect_from(ports.next().context("no port")?, to)?;
        let first = connection.ask()?.answer()?;
        Ok((first.peer, (connection, first)))
    })?;
    let (socket, first_datagram) = open_owned(node, Protocol::Udp, || {
        let socket = client.udp(lab.family)?;
        let first = socket.ask(to)?.answer()?;
        Ok((first.peer, (socket, first)))
    })?;
    let mut witness = Held::open(&client, Protocol::Tcp, to)?;

    let mut other = client.connect_from(first.peer.port(), direct)?;
    let expected = [
        Outcome::Answered(first),
        Outcome::Answered(first_datagram),
        Outcome::Answered(other.ask()?.answered_by(&backend)?),
        Outcome::Answered(socket.ask(direct)?.answered_by(&backend)?),
    ];
    ensure!(
        expected[0] != expected[2] && expected[1] != expected[3],
        "{expected:?}"
    );
    let mut all_go_on = || {
        let found = [
            connection.ask()?,
            socket.ask(to)?,
            other.ask()?,
            socket.ask(direct)?,
        ];
        ensure!(found == expected, "{found:?}, not {expected:?}");
        Ok(())
    };
    all_go_on()?;

    // Conntrack refuses the two flows, as it has their tuples. It takes the youngest.
    node.agent.start()?;
    eventually("the agent has tried to export them", || {
        witness.check()?;
        ensure!(
            !is_owned(node, Protocol::Tcp, witness.first.peer)?,
            "it has not"
        );
        Ok(())
    })?;
    (0..100).try_for_each(|_| all_go_on())
}
