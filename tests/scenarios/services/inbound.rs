//! The ways in to a Service that a balancer, a speaker or the node itself decides on.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use lab::{
    Frontend, Lab, Machine, Outcome, Protocol, Proxy, SERVICE_PORT, Scenario, address::NODES,
};
use serde_json::json;

use crate::{services::unmatched::answer_beyond_the_router, support::survey::all_of};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(local_policy_binds_only_outside_clients).sampled(),
        Scenario::new(proxying_balancer_is_not_bypassed).sampled(),
        Scenario::new(connections_follow_the_speaker).sampled(),
        Scenario::new(host_reaches_node_ports_on_loopback)
            .only(|shape| shape.proxy != Proxy::NFTABLES)
            .in_one_family()
            .sampled(),
    ]
}

fn local_policy_binds_only_outside_clients(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.service("web").exposed().backends(&[&backend]);
    let web = lab.publish(web.with("externalTrafficPolicy", "Local"))?;
    let to = web.at(Frontend::LoadBalancer);

    pod.reaches(to, &backend)?;
    lab.node(0).reaches(to, &backend)?;
    lab.outside_client
        .glance(Protocol::Tcp, to)?
        .is(&Outcome::TimedOut)?;
    lab.outside_client
        .reaches(web.at(Frontend::NodePort(1)), &backend)
}

fn proxying_balancer_is_not_bypassed(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let clients: [&Machine; _] = [&pod, lab.node(0)];
    let web = lab.service("web").backends(&[&backend]);
    let to = web.at(Frontend::LoadBalancer);

    answer_beyond_the_router(lab, to.ip(), || {
        for (mode, server) in [("Proxy", &lab.outside_server), ("VIP", &backend)] {
            lab.publish(
                web.clone()
                    .balanced_by(json!({ "ip": to.ip(), "ipMode": mode })),
            )?;
            all_of(&clients, |client| client.reaches(to, server))?;
        }
        Ok(())
    })
}

/// As with MetalLB in layer 2 mode. All that a speaker does is fill the router's neighbour table.
fn connections_follow_the_speaker(lab: &Lab) -> Result<()> {
    let backends = [lab.add_pod("first", 0)?, lab.add_pod("second", 1)?];
    let ip = NODES.host(200).get(lab.family);
    let web = lab.service("web").backends(&[&backends[0], &backends[1]]);
    lab.publish(
        web.balanced_by(json!({ "ip": ip }))
            .with("externalTrafficPolicy", "Local"),
    )?;
    let to = SocketAddr::new(ip, SERVICE_PORT);

    lab.outside_client
        .glance(Protocol::Udp, to)?
        .is(&Outcome::TimedOut)?;
    let neighbour = lab.router.run(&format!("ip neighbour show {ip}"))?;
    ensure!(
        !neighbour.contains("lladdr"),
        "a node speaks for the address: {neighbour}"
    );

    for (node, backend) in lab.nodes.iter().zip(&backends) {
        let mac = node.addresses().mac_text();
        lab.router
            .ip(&format!("neighbour replace {ip} lladdr {mac} dev lan"))?;
        lab.outside_client.reaches(to, backend)?;
    }
    lab.router.ip(&format!("neighbour delete {ip} dev lan"))
}

fn host_reaches_node_ports_on_loopback(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let backends: [&Machine; _] = [&near, &far, lab.node(0)];
    for backend in backends {
        let web = lab.publish(lab.service(backend.name()).exposed().backends(&[backend]))?;
        lab.node(0)
            .reaches((Ipv4Addr::LOCALHOST, web.node_port()).into(), backend)?;
    }
    Ok(())
}
