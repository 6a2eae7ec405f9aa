//! Anyone who may write a Service may write any externalIP, and must gain nothing by it.

use std::{
    io::Read as _,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Protocol, Proxy, SERVICE_PORT, Scenario, Service, Shape,
    address::API_SERVER,
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use crate::support::survey::all_of;

pub fn scenarios() -> Vec<Scenario> {
    fn on_one_shape(shape: Shape) -> bool {
        shape.proxy == Proxy::SLUICE
    }
    vec![
        Scenario::new(external_ip_of_a_node_takes_only_its_port).sampled(),
        Scenario::new(cluster_addresses_cannot_be_claimed)
            .only(Shape::is_sluice)
            .sampled(),
        // The API server refuses these itself, and sets an object's age.
        Scenario::new(special_addresses_cannot_be_claimed)
            .on_manifests()
            .only(on_one_shape)
            .in_one_family(),
        Scenario::new(contested_socket_goes_by_kind_then_age)
            .on_manifests()
            .only(on_one_shape),
    ]
}

fn claim(name: &str, socket: SocketAddr, backend: &Machine) -> Service {
    let service = Service::new(name, Family::of(socket.ip())).on_port(socket.port());
    service
        .with("externalIPs", json!([socket.ip()]))
        .backends(&[backend])
}

fn external_ip_of_a_node_takes_only_its_port(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let claimed = SocketAddr::new(lab.node(1).address(lab.family), SERVICE_PORT);
    lab.publish(claim("web", claimed, &backend))?;

    let clients: [&Machine; _] = [&pod, lab.node(0), lab.node(1), &lab.outside_client];
    all_of(&clients, |client| {
        client.reaches(claimed, &backend)?;
        ping(client, claimed.ip())?;
        client.reaches(lab.node(1).endpoint(lab.family), lab.node(1))
    })
}

fn ping(client: &Machine, ip: IpAddr) -> Result<()> {
    let (to, family) = (SocketAddr::new(ip, 0), Family::of(ip));
    let (icmp, echo) = family.pick(
        (socket2::Protocol::ICMPV4, 8),
        (socket2::Protocol::ICMPV6, 128),
    );
    client.sysctl(&[("net/ipv4/ping_group_range", "0 0")])?;
    let mut socket = client.enter(|| {
        Ok(Socket::new(
            Domain::for_address(to),
            Type::DGRAM,
            Some(icmp),
        )?)
    })?;
    socket.set_read_timeout(Some(Duration::from_secs(3)))?;
    socket.send_to(&[echo, 0, 0, 0, 0, 0, 0, 1], &to.into())?;
    let reply = socket.read_exact(&mut [0; 8]);
    reply.with_context(|| format!("{client} pings {ip}"))
}

fn cluster_addresses_cannot_be_claimed(lab: &Lab) -> Result<()> {
    let victim = lab.add_pod("victim", 1)?;
    let kubelet = SocketAddr::new(lab.node(1).address(lab.family), 10_250);
    is_refused(lab, victim.endpoint(lab.family), "pods' range")?;
    is_refused(lab, lab.service("future").cluster_ip(), "Services' range")?;
    is_refused(lab, kubelet, "kubelet")?;
    is_refused(lab, (API_SERVER, 6443).into(), "API server")
}

fn special_addresses_cannot_be_claimed(lab: &Lab) -> Result<()> {
    is_refused(lab, (Ipv4Addr::LOCALHOST, SERVICE_PORT).into(), "loopback")?;
    is_refused(lab, ([169, 254, 7, 7], SERVICE_PORT).into(), "link-local")
}

/// The claim is reported and has no effect, and the rest of its Service works.
fn is_refused(lab: &Lab, socket: SocketAddr, reason: &str) -> Result<()> {
    let (node, thief) = (lab.node(0), &lab.outside_server);
    let service = claim("thief", socket, thief);
    lab.apply(&service)?;
    lab.settle_in(Family::of(socket.ip()))?;

    node.agent
        .logs(&["default/thief", &socket.to_string(), reason])?;
    node.reaches(service.cluster_ip(), thief)?;
    let outcome = node.glance(Protocol::Tcp, socket)?;
    ensure!(
        outcome.answered_by(thief).is_err(),
        "{socket} was taken over"
    );
    lab.delete_object(&service.object())
}

fn contested_socket_goes_by_kind_then_age(lab: &Lab) -> Result<()> {
    let (a, b, c) = (
        lab.add_pod("a", 0)?,
        lab.add_pod("b", 0)?,
        lab.add_pod("c", 0)?,
    );
    let balanced = lab.service("newest").exposed().backends(&[&a]);
    let socket = balanced.at(Frontend::LoadBalancer);
    let by_rank = [
        (balanced, 2003, &a),
        (claim("older", socket, &b), 2001, &b),
        (claim("newer", socket, &c), 2002, &c),
    ];
    for (service, year, _) in by_rank.iter().rev() {
        let mut object = service.object();
        object["metadata"]["creationTimestamp"] = format!("{year}-01-01T00:00:00Z").into();
        lab.apply_object(&service.slice(lab.family))?;
        lab.apply_object(&object)?;
    }
    lab.node(0)
        .agent
        .logs(&["default/older", &socket.to_string(), "default/newest"])?;

    for (service, _, backend) in &by_rank {
        lab.settle()?;
        let reached = lab.outside_client.reaches(socket, backend);
        reached.with_context(|| format!("{} should have it", service.name()))?;
        lab.delete_object(&service.object())?;
    }
    Ok(())
}
