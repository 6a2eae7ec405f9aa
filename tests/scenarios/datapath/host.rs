//! The host as a client, with its own routes and firewall.

use std::net::SocketAddr;

use anyhow::Result;
use lab::{
    Frontend, Lab, Network, Outcome, Protocol, Proxy, SERVICE_PORT, Scenario, Shape,
    address::{GATEWAY, NODES},
    eventually,
};
use serde_json::json;

use crate::support::survey::all_reach;

pub fn scenarios() -> Vec<Scenario> {
    fn with_reference(shape: Shape) -> bool {
        matches!(shape.proxy, Proxy::SLUICE | Proxy::NFTABLES)
            && matches!(shape.network, Network::Routed | Network::Vxlan)
    }
    vec![
        Scenario::new(host_reaches_an_on_link_frontend_that_nobody_announces)
            .widened()
            .only(with_reference),
        Scenario::new(host_firewall_sees_no_invalid_packet)
            .widened()
            .only(with_reference),
        Scenario::new(host_needs_a_route_to_a_frontend)
            .widened()
            .only(|shape| with_reference(shape) && shape.network == Network::Routed),
    ]
}

fn host_reaches_an_on_link_frontend_that_nobody_announces(lab: &Lab) -> Result<()> {
    let (host, backend) = (lab.node(0), lab.add_pod("backend", 1)?);
    let web = lab.service("web").exposed().backends(&[&backend]);
    let (unowned, owned) = (
        NODES.host(240).get(lab.family),
        lab.router.address(lab.family),
    );
    let mut object = web.object();
    object["status"]["loadBalancer"]["ingress"] = json!([{ "ip": unowned }, { "ip": owned }]);
    lab.apply_object(&web.slice(lab.family))?;
    lab.apply_object(&object)?;
    lab.settle()?;

    for to in [unowned, owned].map(|ip| SocketAddr::new(ip, SERVICE_PORT)) {
        eventually("the host is answered", || {
            host.glance(Protocol::Udp, to)?.answered_by(&backend)
        })?;
        host.connect(to)?.upload(1 << 20)?.answered_by(&backend)?;
    }
    host.reaches(lab.router.endpoint(lab.family), &lab.router)
}

fn host_firewall_sees_no_invalid_packet(lab: &Lab) -> Result<()> {
    let (host, near, far) = (lab.node(0), lab.add_pod("near", 0)?, lab.add_pod("far", 1)?);
    let firewall = |action| {
        ["INPUT", "OUTPUT"].into_iter().try_for_each(|chain| {
            let rule = format!("{action} {chain} -m conntrack --ctstate INVALID -j DROP");
            host.run(&format!("{} {rule}", lab.family.iptables()))
                .map(drop)
        })
    };
    firewall("-I")?;
    for (name, backend) in [("host", &**host), ("near", &near), ("far", &far)] {
        let web = lab.publish(lab.service(name).exposed().backends(&[backend]))?;
        all_reach(lab, &[host], &web, backend)?;
        host.connect(web.cluster_ip())?
            .download(1 << 20)?
            .answered_by(backend)?;
    }
    firewall("-D")
}

/// The host's socket fails before any packet exists, under kube-proxy just the same.
fn host_needs_a_route_to_a_frontend(lab: &Lab) -> Result<()> {
    let (host, backend) = (lab.node(0), lab.add_pod("backend", 0)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let gateway = NODES.host(GATEWAY).get(lab.family);

    host.ip(&format!("route delete default via {gateway}"))?;
    host.dial(Protocol::Tcp, web.cluster_ip())?
        .is(&Outcome::Unreachable)?;
    host.reaches(web.at(Frontend::NodePort(0)), &backend)?;
    host.ip(&format!("route add default via {gateway}"))?;
    host.reaches(web.cluster_ip(), &backend)
}
