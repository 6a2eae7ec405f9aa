//! What becomes of a flow as its Service changes, and beside other flows from the same port.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lab::{Frontend, Lab, Machine, Pod, Scenario, Service, Shape};

use crate::support::survey::all_of;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(udp_flow_heals_when_its_backend_goes),
        Scenario::new(udp_flow_stays_while_its_backend_serves),
        Scenario::new(established_tcp_drains),
        Scenario::new(one_source_port_serves_three_flows).only(Shape::serves_neighbours),
    ]
}

/// A pod, a host and an outside machine, each with the address that it would dial.
fn usual_paths<'a>(lab: &'a Lab, pod: &'a Pod, web: &Service) -> [(&'a Machine, SocketAddr); 3] {
    [
        (pod, web.cluster_ip()),
        (lab.node(0), web.cluster_ip()),
        (&lab.outside_client, web.at(Frontend::NodePort(0))),
    ]
}

/// Opens something on each of the [`usual_paths`].
fn open_each<T>(
    paths: [(&Machine, SocketAddr); 3],
    open: impl Fn(&Machine, SocketAddr) -> Result<T>,
) -> Result<Vec<(String, SocketAddr, T)>> {
    let open = |(client, to)| {
        let label = format!("{client} → {to}");
        Ok((label.clone(), to, open(client, to).context(label)?))
    };
    paths.into_iter().map(open).collect()
}

fn udp_flow_heals_when_its_backend_goes(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&old]))?;
    let flows = open_each(usual_paths(lab, &pod, &dns), |client, to| {
        let socket = client.udp(lab.family)?;
        socket.ask(to)?.answered_by(&old).map(|_| socket)
    })?;

    // The old backend goes on answering, so only the proxy can move these flows.
    lab.publish(dns.backends(&[&new]))?;
    for (label, to, socket) in flows {
        socket.ask(to)?.answered_by(&new).context(label)?;
    }
    Ok(())
}

fn udp_flow_stays_while_its_backend_serves(lab: &Lab) -> Result<()> {
    let (pod, first) = (lab.add_pod("client", 0)?, lab.add_pod("first", 1)?);
    let dns = lab.publish(lab.service("dns").exposed().backends(&[&first]))?;
    let flows = open_each(usual_paths(lab, &pod, &dns), |client, to| {
        let socket = client.udp(lab.family)?;
        socket.ask(to)?.answer().map(|answer| (socket, answer))
    })?;

    let sets: [&[&Machine]; _] = [
        &[lab.node(1), &lab.outside_server, &first],
        &[&first, &lab.outside_server],
    ];
    for backends in sets {
        lab.publish(dns.clone().backends(backends))?;
        for (label, to, (socket, before)) in &flows {
            let after = socket.ask(*to)?.answer().context(label.clone())?;
            ensure!(
                after == *before,
                "{label} went from {before:?} to {after:?}"
            );
        }
    }
    Ok(())
}

fn established_tcp_drains(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let (old, new) = (lab.add_pod("old", 1)?, lab.add_pod("new", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&old]))?;
    let mut held = open_each(usual_paths(lab, &pod, &web), Machine::connect)?;

    let web = lab.publish(web.backends(&[&new]))?;
    pod.reaches(web.cluster_ip(), &new)?;
    for (label, _, connection) in &mut held {
        connection.ask()?.answered_by(&old).context(label.clone())?;
    }
    Ok(())
}

/// After translation all three flows have one destination, yet each needs its own replies.
fn one_source_port_serves_three_flows(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let backend = lab.add_pod("backend", 0)?;
    let one = lab.service("one").backends(&[&backend]);
    lab.apply(&one)?;
    let two = lab.publish(lab.service("two").backends(&[&backend]))?;
    let (one, two, direct) = (
        one.cluster_ip(),
        two.cluster_ip(),
        backend.endpoint(lab.family),
    );

    if lab::is_emulated() {
        // Before Linux 6.7, IPv6 hands a reply to the socket that had its tuple before netfilter's
        // NAT, whichever proxy's rule that is.
        lab.node(1).sysctl(&[
            ("net/ipv4/tcp_early_demux", "0"),
            ("net/ipv4/udp_early_demux", "0"),
        ])?;
    }
    let clients: [&Machine; _] = [&near, &far, lab.node(1)];
    all_of(&clients, |client| {
        [(20_001, [one, two, direct]), (20_002, [direct, one, two])]
            .into_iter()
            .try_for_each(|(port, targets)| {
                share_port(lab, client, port, &targets, &backend)
                    .with_context(|| format!("{client} dials {targets:?} from port {port}"))
            })
    })
}

/// Opens a flow to each target in turn, and after each checks that all so far still work.
fn share_port(
    lab: &Lab,
    client: &Machine,
    port: u16,
    targets: &[SocketAddr],
    backend: &Machine,
) -> Result<()> {
    let socket = client.udp_from(lab.family, port)?;
    let mut open = Vec::new();
    for &target in targets {
        open.push((target, client.connect_from(port, target)?));
        for (to, connection) in &mut open {
            connection
                .ask()?
                .answered_by(backend)
                .with_context(|| format!("TCP {to}"))?;
            socket
                .ask(*to)?
                .answered_by(backend)
                .with_context(|| format!("UDP {to}"))?;
        }
    }
    Ok(())
}
