//! Packets for a Service's address, or one like it, but for none of its ports.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use lab::{
    Frontend, Lab, Machine, Outcome, Protocol, Proxy, SERVICE_PORT, Scenario, Shape, address::NODES,
};
use serde_json::json;

use crate::support::survey::all_of;

const OTHER_PORT: u16 = 9;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(unknown_port_of_a_cluster_ip_is_refused)
            .only(|shape| shape.proxy != Proxy::IPTABLES)
            .sampled(),
        Scenario::new(unknown_cluster_ip_is_passed_on)
            .only(|shape| shape.proxy != Proxy::NFTABLES)
            .sampled(),
        Scenario::new(unknown_port_of_a_balancer_does_not_loop)
            .only(Shape::is_sluice)
            .sampled(),
        Scenario::new(owner_of_a_balancer_ip_keeps_its_other_ports).sampled(),
    ]
}

/// While `play` runs, the outside server answers whatever the nodes send out to `ip`.
pub fn answer_beyond_the_router(
    lab: &Lab,
    ip: IpAddr,
    play: impl Fn() -> Result<()>,
) -> Result<()> {
    let (iptables, server) = (
        lab.family.iptables(),
        lab.outside_server.endpoint(lab.family),
    );
    let rules = |verb| {
        Protocol::BOTH.into_iter().try_for_each(|protocol| {
            let rule = format!("PREROUTING -i lan -p {protocol} -d {ip} -j DNAT --to {server}");
            lab.router
                .run(&format!("{iptables} -t nat {verb} {rule}"))
                .map(drop)
        })
    };
    rules("-A")?;
    play()?;
    rules("-D")
}

fn unknown_port_of_a_cluster_ip_is_refused(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let web = lab.publish(lab.service("web").backends(&[lab.node(1)]))?;
    let to = SocketAddr::new(web.cluster_ip().ip(), OTHER_PORT);

    let clients: [&Machine; _] = [&pod, lab.node(0)];
    all_of(&Protocol::BOTH, |&protocol| {
        all_of(&clients, |client| {
            client.dial(protocol, to)?.is(&Outcome::Refused)
        })
    })
}

/// It may be a Service of another proxy.
fn unknown_cluster_ip_is_passed_on(lab: &Lab) -> Result<()> {
    let pod = lab.add_pod("client", 0)?;
    let to = lab.service("never-published").cluster_ip();

    answer_beyond_the_router(lab, to.ip(), || {
        pod.reaches(to, &lab.outside_server)?;
        lab.node(0).reaches(to, &lab.outside_server)
    })
}

/// A packet that went round between router and node would end as "time exceeded".
fn unknown_port_of_a_balancer_does_not_loop(lab: &Lab) -> Result<()> {
    let web = lab.service("web").exposed().backends(&[lab.node(1)]);
    let to = SocketAddr::new(web.at(Frontend::LoadBalancer).ip(), OTHER_PORT);
    let client = &lab.outside_client;
    client.dial(Protocol::Udp, to)?.is(&Outcome::Unreachable)?;

    lab.publish(web)?;
    all_of(&Protocol::BOTH, |&protocol| {
        client.glance(protocol, to)?.is(&Outcome::TimedOut)
    })
}

fn owner_of_a_balancer_ip_keeps_its_other_ports(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let owner = Machine::new("owner", NODES.host(201))?;
    lab.router.join_lan(&owner)?;
    let (ip, own_port) = (owner.address(lab.family), owner.endpoint(lab.family));
    lab.publish(
        lab.service("web")
            .backends(&[&backend])
            .balanced_by(json!({ "ip": ip })),
    )?;

    let clients: [&Machine; _] = [&pod, lab.node(0)];
    all_of(&clients, |client| {
        client.reaches(own_port, &owner)?;
        client.reaches(SocketAddr::new(ip, SERVICE_PORT), &backend)
    })?;

    // This leaves the node by the device that it came in by, yet it is no loop.
    let detour = format!("{ip} via {}", lab.node(0).address(lab.family));
    lab.router.ip(&format!("route add {detour}"))?;
    lab.outside_client
        .dial(Protocol::Udp, own_port)?
        .answered_by(&owner)?;
    lab.router.ip(&format!(
        "route delete {detour}\nlink delete {}",
        lab.router.port(&owner)
    ))
}
