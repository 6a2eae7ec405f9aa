//! Routes, routing rules and IPsec policies apply to the backend, and never to the frontend.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Proxy, Scenario, Tunnel, UPLINK,
    address::{API_SERVER, CLUSTER_IPS, GATEWAY, NODES, pod_subnet},
};
use serde_json::json;

use super::{
    case,
    changes::{Changes, SECOND, Tap, spare_address},
    flows::{
        Cast, HEALTH_CHECK_PORT, are_open, converse, on_each, publish_local, until_fast, ways,
    },
    in_iptables_mode, on_every_path, on_the_overlay,
};
use crate::support::operator::await_status;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        // Only under `all` would a flow's first packet skip the policies.
        case(ipsec_policy_lets_nothing_leave_in_clear)
            .only(on_every_path)
            .everyday_on(|shape| shape.proxy == Proxy::SLUICE_ALL),
        case(kubespan_mark_sends_every_flow_by_its_link),
        case(address_in_a_local_route_answers_health_checks).only(in_iptables_mode),
        // IPv6 picks the source by the destination, and not by the next hop.
        case(masquerade_source_is_in_the_subnet_of_the_next_hop)
            .only(on_every_path)
            .in_one_family(),
        case(host_is_served_while_its_gateway_is_dead).only(on_the_overlay),
        case(host_is_served_with_the_service_range_on_link).only(on_the_overlay),
        case(vpn_hub_forwards_other_ports_of_a_balancer_address).only(on_every_path),
    ]
}

/// The policies have no key, so whatever leaves is in clear.
fn ipsec_policy_lets_nothing_leave_in_clear(lab: &Lab) -> Result<()> {
    let cast = Cast::with_backend_on(lab, 1)?;
    let [own, peer] = [0, 1].map(|node| lab.node(node).address(lab.family));
    let [own_pods, peer_pods] = [0, 1].map(|node| pod_subnet(node).get(lab.family));
    let tap = Tap::new(lab, &format!("IP daddr {peer_pods}"))?;
    let dial_all = || {
        on_each(&cast.ways(lab), |client, protocol, to| {
            // The host's own call may fail in any way.
            let _ = client.glance(protocol, to);
            Ok(())
        })
    };
    let mut node = Changes::to(lab, lab.node(0));
    for source in [own.into(), own_pods] {
        let policy = format!("src {source} dst {peer_pods} dir out");
        node.run(
            &format!("ip xfrm policy add {policy} tmpl src {own} dst {peer} proto esp mode tunnel"),
            &format!("ip xfrm policy delete {policy}"),
        )?;
    }
    tap.is_silent_during(dial_all)?;

    drop(node);
    dial_all()?;
    ensure!(tap.count()? > 0, "the tap sees nothing");
    Ok(())
}

fn kubespan_mark_sends_every_flow_by_its_link(lab: &Lab) -> Result<()> {
    let cast = Cast::with_backend_on(lab, 1)?;
    beside_kubespan(lab, || {
        until_fast(lab, || are_open(&cast.ways(lab), &cast.backend))
    })
}

/// Fails if a packet for the second node's pods leaves by the uplink during `work`.
pub fn beside_kubespan(lab: &Lab, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let peer_pods = pod_subnet(1).get(lab.family);
    let mut node = Changes::to(lab, lab.node(0));
    let [_, peer] = node.wire_to(lab.node(1))?.map(|end| end.get(lab.family));
    node.add("route", &format!("default via {peer} table 180"))?;
    node.add("rule", "fwmark 0x40/0x60 table 180")?;
    let mark = format!("IP daddr {peer_pods} meta mark set meta mark | 0x40");
    node.chain("filter hook prerouting priority 0", &mark)?;
    node.chain("route hook output priority 0", &mark)?;

    let tap = Tap::new(lab, &format!("IP daddr {peer_pods}"))?;
    tap.is_silent_during(work)
}

/// On Google Cloud, the balancer's address is on no device, and its probes are sent to it.
fn address_in_a_local_route_answers_health_checks(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 0)?;
    let web = publish_local(lab, &backend)?;
    let balancer = web.at(Frontend::LoadBalancer);
    let mut node = Changes::to(lab, lab.node(0));
    node.add(
        "route",
        &format!("local {} dev {UPLINK} scope host proto 66", balancer.ip()),
    )?;
    let probed = SocketAddr::new(balancer.ip(), HEALTH_CHECK_PORT);
    await_status(lab, probed, "/healthz", 200)?;
    are_open(&[(&lab.outside_client, balancer)], &backend)
}

fn masquerade_source_is_in_the_subnet_of_the_next_hop(lab: &Lab) -> Result<()> {
    let Cast { backend, web, .. } = &Cast::with_backend_on(lab, 1)?;
    let [own, peer] = [1, 2].map(|host| spare_address(host).v4);
    let (mut first, mut second) = (Changes::to(lab, lab.node(0)), Changes::to(lab, lab.node(1)));
    first.add("address", &format!("{own}/24 dev {UPLINK}"))?;
    second.add("address", &format!("{peer}/24 dev {UPLINK}"))?;
    let route = format!("ip route replace {} via", pod_subnet(1).get(Family::V4));
    first.run(
        &format!("{route} {peer}"),
        &format!("{route} {}", lab.node(1).address(Family::V4)),
    )?;
    lab.settle()?;
    let masqueraded = ways(lab, &[lab.node(0), &lab.outside_client], web);
    on_each(&masqueraded, |client, protocol, to| {
        let source = converse(client, protocol, to, backend)?.peer;
        ensure!(source.ip() == own, "the backend saw {source}");
        Ok(())
    })
}

fn host_is_served_while_its_gateway_is_dead(lab: &Lab) -> Result<()> {
    let Cast { backend, web, .. } = &Cast::with_backend_on(lab, 1)?;
    let (host, gateway): (&Machine, _) = (lab.node(0), NODES.host(GATEWAY));
    let mut node = Changes::to(lab, host);
    let to_the_api = format!("{API_SERVER} via {}", gateway.v4);
    node.run(
        &format!("ip route add {to_the_api}"),
        &format!("ip route delete {to_the_api}"),
    )?;
    let unplugged = Machine::new("unplugged", spare_address(2))?;
    let [_, without_carrier] = node.wire_to(&unplugged)?;
    unplugged.ip(&format!("link set {SECOND} down"))?;

    for dead in [NODES.host(99), without_carrier] {
        let [dead, living] = [dead, gateway].map(|next_hop| next_hop.get(lab.family));
        let mut node = Changes::to(lab, host);
        node.run(
            &format!("ip route replace default via {dead}"),
            &format!("ip route replace default via {living}"),
        )?;
        are_open(&[(host, web.cluster_ip())], backend)
            .with_context(|| format!("with the gateway {dead}"))?;
    }
    Ok(())
}

/// That is the usual advice for a node that has no default route.
fn host_is_served_with_the_service_range_on_link(lab: &Lab) -> Result<()> {
    let Cast { pod, backend, web } = &Cast::with_backend_on(lab, 1)?;
    let (mut node, range) = (Changes::to(lab, lab.node(0)), CLUSTER_IPS.get(lab.family));
    node.add("route", &format!("{range} dev {UPLINK}"))?;
    lab.settle()?;
    let to = web.cluster_ip();
    are_open(&[(lab.node(0), to), (pod, to)], backend)
}

/// Packets between the spokes enter and leave the hub by one device, as if they were in a loop.
fn vpn_hub_forwards_other_ports_of_a_balancer_address(lab: &Lab) -> Result<()> {
    let vpn = Machine::new("vpn", spare_address(1))?;
    let _tunnel = Tunnel::new(lab.node(0), &vpn)?;
    vpn.sysctl(&[
        ("net/ipv4/ip_forward", "1"),
        ("net/ipv6/conf/all/forwarding", "1"),
    ])?;
    vpn.run(&format!(
        "ip {} rule add iif tun0 table 7",
        lab.family.pick("-4", "-6")
    ))?;
    let (client, server) = (
        spoke(lab, &vpn, "client", 2)?,
        spoke(lab, &vpn, "server", 3)?,
    );
    let (backend, shared) = (lab.add_pod("backend", 0)?, server.address(lab.family));
    let web = lab.service("web").backends(&[&backend]);
    let web = lab.publish(web.balanced_by(json!({ "ip": shared })))?;
    lab.await_served(&vpn)?;

    let balancer = SocketAddr::new(shared, web.cluster_ip().port());
    are_open(&[(&client, balancer)], &backend)?;
    are_open(&[(&client, server.endpoint(lab.family))], &server)
}

/// A machine behind `vpn`, which hands all of its packets to the hub.
fn spoke(lab: &Lab, vpn: &Machine, name: &str, host: u8) -> Result<Machine> {
    let spoke = Machine::new(name, spare_address(host))?;
    let own = spoke.address(lab.family);
    let gateway = lab.family.pick("169.254.1.1", "fe80::1");
    let [near, far] = [vpn, &spoke].map(|end| end.addresses().mac_text());
    vpn.ip(&format!(
        "link add {name} address {near} up type veth peer name {UPLINK} address {far} netns {}
         route add {own} dev {name} table 7
         neighbour add {own} lladdr {far} dev {name}",
        spoke.netns()
    ))?;
    spoke.ip(&format!(
        "link set {UPLINK} up
         address add {own} dev {UPLINK}
         route add default via {gateway} dev {UPLINK} onlink
         neighbour add {gateway} lladdr {near} dev {UPLINK}"
    ))?;
    lab.node(0).ip(&format!("route add {own} dev tun0"))?;
    Ok(spoke)
}
