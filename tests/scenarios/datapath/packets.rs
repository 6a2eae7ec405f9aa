//! Packets that are easy to forget, from real sockets: large ones, errors, and those of odd devices.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use lab::{
    Family, Frontend, Lab, Machine, Network, Outcome, Protocol, Proxy, Scenario, Shape,
    TARGET_PORT, Tunnel, UPLINK, address::NODES, eventually,
};

use crate::support::{
    echo::{self, Echo, publish_with_target_port},
    survey::{all_of, all_reach, survey},
};

pub fn scenarios() -> Vec<Scenario> {
    fn tc(shape: Shape) -> bool {
        matches!(shape.proxy, Proxy::SLUICE | Proxy::SLUICE_ALL)
            && shape.network != Network::Bridge { netfilter: true }
    }
    fn routed(shape: Shape) -> bool {
        shape.is_sluice() && shape.network == Network::Routed
    }
    vec![
        Scenario::new(closed_backend_port_refuses)
            .widened()
            .only(tc),
        Scenario::new(fragmented_datagrams_arrive_whole)
            .widened()
            .only(tc),
        Scenario::new(device_without_link_header_is_served)
            .widened()
            .only(|shape| routed(shape) && tc(shape)),
        Scenario::new(transfers_find_the_path_mtu)
            .only(routed)
            .spoils_cluster(),
        Scenario::new(nodes_without_offloads_serve)
            .widened()
            .only(|shape| routed(shape) && tc(shape))
            .in_one_family()
            .spoils_cluster(),
    ]
}

fn closed_backend_port_refuses(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.service("web").exposed().backends(&[&backend]);
    publish_with_target_port(lab, &web, TARGET_PORT + 1)?;
    survey(
        lab,
        &[&pod, lab.node(0), &lab.outside_client],
        &web,
        |path| {
            path.client
                .dial(path.protocol, path.to)?
                .is(&Outcome::Refused)
        },
    )
}

fn fragmented_datagrams_arrive_whole(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let backend = lab.add_pod("backend", 1)?;
    let web = lab.service("echo").exposed().backends(&[&backend]);
    let echo = Echo::behind(lab, &web, &backend)?;

    let clients: [&Machine; _] = [&near, &far, lab.node(0), &lab.outside_client];
    // Under kube-proxy too, IPv6 fragments from a wider link do not make it into the overlay.
    let is_lost_anyway = lab.shape.network == Network::Vxlan && lab.family == Family::V6;
    for &client in &clients[..clients.len() - usize::from(is_lost_anyway)] {
        for to in lab.frontends_for(client).map(|frontend| web.at(frontend)) {
            let socket = echo::client(lab, client)?;
            // A datagram may be spent on learning the path's MTU.
            eventually(&format!("{client} has 4 kB echoed by {to}"), || {
                echo.trip(&socket, to, 4000)
            })?;
        }
    }
    let (socket, own) = (
        echo::client(lab, lab.node(0))?,
        web.at(Frontend::NodePort(0)),
    );
    for length in [1473, 2952, 2953, 32_000] {
        eventually(&format!("the host has {length} bytes echoed"), || {
            echo.trip(&socket, own, length)
        })?;
    }
    // The host has taken the pods' MTU for the other node's, which would narrow the overlay.
    lab.node(0).run("ip -4 route flush cache")?;
    lab.node(0).run("ip -6 route flush cache").map(drop)
}

/// The narrow hop is a route of the router, so neither end's MSS gives it away.
fn transfers_find_the_path_mtu(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let inside = lab.publish(lab.service("inside").exposed().backends(&[&backend]))?;
    let outside = lab.publish(
        lab.service("outside")
            .exposed()
            .backends(&[&lab.outside_server]),
    )?;
    for far in [&lab.outside_client, &lab.outside_server] {
        let (address, port) = (far.address(lab.family), lab.router.port(far));
        lab.router
            .ip(&format!("route add {address} dev {port} mtu lock 1280"))?;
    }
    let paths: [(&Machine, _); _] = [
        (&lab.outside_client, inside.at(Frontend::NodePort(0))),
        (&lab.outside_client, outside.at(Frontend::LoadBalancer)),
        (&pod, outside.cluster_ip()),
        (&pod, outside.at(Frontend::NodePort(1))),
        (lab.node(0), outside.cluster_ip()),
        (lab.node(0), outside.at(Frontend::LoadBalancer)),
    ];
    all_of(&paths, |&(client, to)| {
        transfers(client, to).with_context(|| format!("{client} → {to}"))
    })
}

fn transfers(client: &Machine, to: SocketAddr) -> Result<()> {
    let mut connection = client.connect(to)?;
    connection.upload(1 << 20)?.answer()?;
    connection.download(1 << 20)?.answer().map(drop)
}

fn nodes_without_offloads_serve(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let none = lab.publish(lab.service("none").exposed())?;
    // The pods keep theirs, so their checksums are finished after Sluice has changed them.
    for (node, device) in [
        (0, UPLINK),
        (1, UPLINK),
        (0, pod.link()),
        (1, backend.link()),
    ] {
        lab.node(node).run(&format!(
            "ethtool --features {device} tx off rx off gso off tso off"
        ))?;
    }
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
    all_reach(lab, &clients, &web, &backend)?;
    all_of(&clients, |client| {
        transfers(client, web.at(Frontend::LoadBalancer))
    })?;
    survey(lab, &clients, &none, |path| {
        path.client
            .dial(path.protocol, path.to)?
            .is(&Outcome::Refused)
    })
}

fn device_without_link_header_is_served(lab: &Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.add_pod("pod", 0)?);
    let remote = Machine::new("remote", NODES.host(200))?;
    let _tunnel = Tunnel::new(node, &remote)?;
    let near = lab.publish(lab.service("near").exposed().backends(&[&pod]))?;
    let far = lab.publish(lab.service("far").exposed().backends(&[&remote]))?;
    let empty = lab.publish(lab.service("empty").exposed())?;
    lab.await_served(&remote)?;

    remote.reaches(near.at(Frontend::NodePort(0)), &pod)?;
    transfers(&remote, near.at(Frontend::LoadBalancer))?;
    for client in [&**node, &pod, &lab.outside_client] {
        client.reaches(far.at(Frontend::LoadBalancer), &remote)?;
    }
    all_of(&Protocol::BOTH, |&protocol| {
        remote
            .dial(protocol, empty.at(Frontend::LoadBalancer))?
            .is(&Outcome::Refused)
    })
}
