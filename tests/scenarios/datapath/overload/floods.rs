//! More flows than the programs' tables hold. They come from the first node, and go to the second.

use std::{
    io::Read,
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::{
    Frontend, GREETING_PORT, Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Server,
    Shape, eventually,
};
use nix::time::ClockId;
use proxy_common::{
    flow::{Flow, Role},
    net::Tuple,
    time, young,
};

use super::{PATIENCE, kill_agents, owned::await_ownership, shrink};
use crate::{
    datapath::{direct_return::Resetter, reuse::await_reuse},
    support::{
        direct_return::{direct, published, sees_client},
        echo::{self, Echo, publish_with_target_port},
        kernel::{entries, put, records, settings},
        traffic::Stage,
    },
};

struct Load {
    max_flows: u32,
    /// In each of the two rounds, with the agents up and down.
    lookups: u32,
    /// The least time from one lookup to the next.
    pace: Duration,
    connections: u32,
}

/// The map for flows that are over has 1,024 entries at least.
const SMALL: Load = Load {
    max_flows: 128,
    lookups: 2400,
    pace: Duration::ZERO,
    connections: 1500,
};
const FULL: Load = Load {
    max_flows: 8192,
    lookups: 2400 * 60,
    pace: Duration::from_nanos(1_000_000_000 / 2400),
    connections: 20_000,
};

pub fn scenarios() -> Vec<Scenario> {
    fn owns_flows(shape: Shape) -> bool {
        shape.network == Network::Routed && shape.proxy == Proxy::SLUICE_ALL
    }
    fn both_levels(shape: Shape) -> bool {
        shape.is_default() || owns_flows(shape)
    }
    fn with_the_reference(shape: Shape) -> bool {
        both_levels(shape) || shape.network == Network::Routed && shape.proxy == Proxy::NFTABLES
    }
    vec![
        Scenario::new(lookups_beyond_the_tables_lose_nothing)
            .only(both_levels)
            .everyday_on(both_levels),
        Scenario::new(short_connections_cost_no_udp_flow)
            .only(both_levels)
            .everyday_on(both_levels),
        Scenario::new(resets_by_backends_make_room_and_nat_takes_the_overflow)
            .only(both_levels)
            .long(),
        Scenario::new(maglev_relays_the_overflow_under_all)
            .only(owns_flows)
            .in_one_family(),
        Scenario::new(a_minute_of_lookups_loses_nothing)
            .only(with_the_reference)
            .in_one_family()
            .long(),
        Scenario::new(twenty_thousand_connections_cost_no_udp_flow)
            .only(with_the_reference)
            .in_one_family()
            .long(),
    ]
}

fn lookups_beyond_the_tables_lose_nothing(lab: &Lab) -> Result<()> {
    lookups_lose_nothing(lab, &SMALL)
}

fn a_minute_of_lookups_loses_nothing(lab: &Lab) -> Result<()> {
    lookups_lose_nothing(lab, &FULL)
}

fn lookups_lose_nothing(lab: &Lab, load: &Load) -> Result<()> {
    let stage = Stage::new(lab)?;
    let dns = lab.add_pod("dns", 1)?;
    let service = lab.publish(lab.service("dns").exposed().backends(&[&dns]))?;
    let ways = [
        (&*stage.client, service.cluster_ip()),
        (&lab.outside_client, service.at(Frontend::NodePort(0))),
    ];
    shrink(lab, load.max_flows)?;
    await_ownership(lab, &stage.client, service.cluster_ip())?;
    let mut held = stage.hold(1)?;
    let flood = || {
        ways.iter()
            .try_for_each(|&(client, to)| look_up(lab, client, to, load))
    };
    stage
        .under_load(&mut held, flood)
        .context("with the agents up")?;
    kill_agents(lab)?;
    stage
        .under_load(&mut held, flood)
        .context("with the agents down")
}

/// Makes half of a round's lookups, each from a new socket. None is repeated.
fn look_up(lab: &Lab, client: &Machine, to: SocketAddr, load: &Load) -> Result<()> {
    const AT_ONCE: u32 = 24;
    let any = (lab.family.unspecified(), 0);
    let ask = |_| {
        let socket = UdpSocket::bind(any)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(to)?;
        socket.send(b"who")?;
        Ok(socket)
    };
    client.enter(|| {
        let start = Instant::now();
        for done in (0..load.lookups / 2).step_by(AT_ONCE as usize) {
            thread::sleep((load.pace * done).saturating_sub(start.elapsed()));
            for socket in (0..AT_ONCE).map(ask).collect::<Result<Vec<_>>>()? {
                socket
                    .recv(&mut [0; 99])
                    .with_context(|| format!("after {done} lookups at {to}"))?;
            }
        }
        Ok(())
    })
}

fn short_connections_cost_no_udp_flow(lab: &Lab) -> Result<()> {
    connections_cost_no_udp_flow(lab, &SMALL)
}

fn twenty_thousand_connections_cost_no_udp_flow(lab: &Lab) -> Result<()> {
    connections_cost_no_udp_flow(lab, &FULL)
}

/// Does only so much of the agents' work that the programs go on opening flows.
fn renew_leases(lab: &Lab) -> Result<()> {
    for node in lab.nodes.iter().filter(|_| lab.shape.is_sluice()) {
        let mut settings = settings(node)?;
        let since_boot = Duration::from(ClockId::CLOCK_MONOTONIC_COARSE.now()?);
        let now = time::Instant::from_nanos(since_boot.as_nanos().try_into()?);
        (settings.lease.renewed_at, settings.clearance.checked_at) = (now, now);
        put(node, "settings", &0_u32, &settings)?;
    }
    Ok(())
}

/// The agents are down, so that none saves a flow by handing it to conntrack.
fn connections_cost_no_udp_flow(lab: &Lab, load: &Load) -> Result<()> {
    const AT_ONCE: u32 = 500;
    let (client, a, b) = (
        lab.add_pod("client", 0)?,
        lab.add_pod("a", 1)?,
        lab.add_pod("b", 1)?,
    );
    let _greeter = a.enter(|| Server::greeter("a", a.addresses()))?;
    let web = lab.service("web").backends(&[&a]);
    publish_with_target_port(lab, &web, GREETING_PORT)?;
    let logs = lab.service("logs").backends(&[&a, &b]);
    let (sinks, to) = (
        [Echo::behind(lab, &logs, &a)?, Echo::behind(lab, &logs, &b)?],
        logs.cluster_ip(),
    );
    // The flows must last as long as the connections take on a busy machine.
    for node in &lab.nodes {
        node.sysctl(&[("net/netfilter/nf_conntrack_udp_timeout", "120")])?;
    }
    shrink(lab, load.max_flows)?;
    await_ownership(lab, &client, to)?;
    if lab.shape.proxy == Proxy::SLUICE {
        let scout = lab.publish(lab.service("scout").backends(&[&a]))?;
        await_reuse(lab, &client, Protocol::Tcp, scout.cluster_ip())?;
    }
    let arrival = |sender: &UdpSocket| {
        sender.send_to(b"log", to)?;
        eventually("the datagram arrives", || {
            let take = |(index, sink): (usize, &Echo)| {
                Some((index, sink.0.recv_from(&mut [0; 9]).ok()?.1))
            };
            sinks
                .iter()
                .enumerate()
                .find_map(take)
                .context("it does not")
        })
    };
    for sink in &sinks {
        sink.0.set_nonblocking(true)?;
        while sink.0.recv(&mut [0; 9]).is_ok() {}
    }
    let senders = (0..16)
        .map(|_| echo::client(lab, &client))
        .collect::<Result<Vec<_>>>()?;
    let firsts = senders.iter().map(arrival).collect::<Result<Vec<_>>>()?;
    kill_agents(lab)?;

    for done in (0..load.connections).step_by(AT_ONCE as usize) {
        renew_leases(lab)?;
        client.enter(|| {
            (done..done + AT_ONCE).try_for_each(|done| {
                let mut stream = TcpStream::connect_timeout(&web.cluster_ip(), PATIENCE)
                    .with_context(|| format!("after {done} connections"))?;
                stream.set_read_timeout(Some(PATIENCE))?;
                ensure!(stream.read_to_end(&mut Vec::new())? > 0, "no greeting");
                Ok(())
            })
        })?;
    }
    if lab.shape.is_sluice() && load.connections as usize > young::SLOTS {
        let records = records(lab.node(0))?.len();
        ensure!(
            records > young::SLOTS / 2,
            "they have left only {records} records"
        );
    }

    for (index, (sender, first)) in senders.iter().zip(firsts).enumerate() {
        if index % 2 == 0 {
            let now = arrival(sender)?;
            ensure!(
                now == first,
                "a one-way sender has moved from {first:?} to {now:?}"
            );
        } else {
            sinks[first.0].0.send_to(b"late", first.1)?;
            sender.set_read_timeout(Some(PATIENCE))?;
            let (_, source) = sender.recv_from(&mut [0; 9]).context("a slow answer")?;
            ensure!(source == to, "a slow answer came from {source}");
        }
    }
    lab.nodes
        .iter()
        .try_for_each(|node| node.sysctl(&[("net/netfilter/nf_conntrack_udp_timeout", "30")]))
}

fn maglev_relays_the_overflow_under_all(lab: &Lab) -> Result<()> {
    let (client, backend) = (&lab.outside_client, lab.add_pod("backend", 1)?);
    shrink(lab, SMALL.max_flows)?;
    let hashed = direct(lab, &backend).annotated("sluice/algorithm", "maglev");
    let (_, to) = published(lab, hashed)?;
    let mut held = (0..SMALL.max_flows + 20)
        .map(|_| client.connect(to))
        .collect::<Result<Vec<_>>>()?;
    (held.iter_mut()).try_for_each(|it| sees_client(lab, it.ask()?.answer()?.peer))
}

fn resets_by_backends_make_room_and_nat_takes_the_overflow(lab: &Lab) -> Result<()> {
    let (client, backend) = (&lab.outside_client, lab.add_pod("backend", 1)?);
    shrink(lab, SMALL.max_flows)?;
    let (web, to) = published(lab, direct(lab, &backend))?;
    let resetter = Resetter::behind(lab, &web, &backend)?;
    kill_agents(lab)?;

    for _ in 0..3 * SMALL.max_flows {
        let mut connection = client.connect(to)?;
        sees_client(lab, resetter.reset_next()?)?;
        connection.receive()?.is(&Outcome::Broken)?;
    }
    eventually("the first node has closed them all", || {
        let flows = entries::<Tuple, Flow>(lab.node(0), "flows")?;
        let is_left = |(key, flow): &&(Tuple, Flow)| {
            flow.role == Role::RELAYED && key.destination == to.ip().into()
        };
        let left = flows.iter().filter(is_left).count();
        ensure!(left == 0, "{left} are left");
        Ok(())
    })?;

    let (mut held, mut masqueraded) = (Vec::new(), 0);
    for _ in 0..SMALL.max_flows + 20 {
        let connection = client.connect(to)?;
        let (stream, peer) = resetter.accept()?;
        masqueraded += u32::from(sees_client(lab, peer).is_err());
        held.push((connection, stream));
    }
    ensure!(
        (20..SMALL.max_flows).contains(&masqueraded),
        "{masqueraded} were masqueraded"
    );
    for (connection, stream) in &mut held {
        connection.send("x")?;
        stream.read_exact(&mut [0; 2])?;
    }
    Ok(())
}
