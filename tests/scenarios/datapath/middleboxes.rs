//! What stands between a client and its Service: a sidecar, a pod that routes, a cache on the node.

use std::net::{SocketAddr, TcpListener};

use anyhow::{Result, ensure};
use lab::{
    Family, Lab, Machine, Scenario, Shape, TARGET_PORT, UPLINK,
    address::{GATEWAY, OUTSIDE_CLIENTS},
    eventually,
};
use socket2::SockRef;

use super::overload::owned::await_ownership;
use crate::support::survey::{all_of, all_reach};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(sidecar_reads_the_original_destination).sampled(),
        Scenario::new(guest_of_a_pod_is_served_like_the_pod).sampled(),
        Scenario::new(node_local_cache_answers_while_it_is_there).sampled(),
        Scenario::new(leftover_ipvs_device_takes_nothing)
            .only(Shape::is_sluice)
            .sampled(),
    ]
}

fn sidecar_reads_the_original_destination(lab: &Lab) -> Result<()> {
    const INBOUND: u16 = 15_001;
    const OUTBOUND: u16 = 15_002;

    let (pod, backend) = (lab.add_pod("meshed", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").backends(&[&backend]))?;
    let sidecar = pod.enter(|| Ok(TcpListener::bind((lab.family.unspecified(), INBOUND))?))?;
    let rule = format!("OUTPUT -p tcp ! --sport {OUTBOUND} -j REDIRECT --to-ports {INBOUND}");
    pod.run(&format!("{} -t nat -A {rule}", lab.family.iptables()))?;

    let _application = pod.connect(web.cluster_ip())?;
    sidecar.set_nonblocking(true)?;
    let (caught, _) = eventually("the sidecar is dialled", || Ok(sidecar.accept()?))?;
    let original = match lab.family {
        Family::V4 => SockRef::from(&caught).original_dst_v4()?.as_socket(),
        Family::V6 => SockRef::from(&caught).original_dst_v6()?.as_socket(),
    };
    ensure!(
        original == Some(web.cluster_ip()),
        "the sidecar read {original:?}"
    );
    let mut onward = pod.connect_from(OUTBOUND, web.cluster_ip())?;
    onward.ask()?.answered_by(&backend).map(drop)
}

/// As a virtual machine is under KubeVirt. Its sockets are in no namespace that the node knows.
fn guest_of_a_pod_is_served_like_the_pod(lab: &Lab) -> Result<()> {
    let (pod, backend) = (lab.add_pod("launcher", 0)?, lab.add_pod("backend", 1)?);
    let inside = OUTSIDE_CLIENTS;
    let guest = Machine::new("guest", inside.host(9))?;
    pod.ip(&format!(
        "link add tap up type veth peer name {UPLINK} netns {}",
        guest.netns()
    ))?;
    pod.ip(&inside.assign(inside.host(GATEWAY), "tap"))?;
    pod.sysctl(&[
        ("net/ipv4/ip_forward", "1"),
        ("net/ipv6/conf/all/forwarding", "1"),
    ])?;
    for iptables in Family::BOTH.map(Family::iptables) {
        pod.run(&format!(
            "{iptables} -t nat -A POSTROUTING -o {UPLINK} -j MASQUERADE"
        ))?;
    }
    guest.ip(&format!(
        "link set {UPLINK} up\n{}",
        inside.assign(guest.addresses(), UPLINK)
    ))?;
    guest.ip(&inside.default_route())?;
    lab.await_served(&guest)?;

    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    all_reach(lab, &[&guest], &web, &backend)
}

/// NodeLocal DNSCache binds the ClusterIP on a device of its own, and exempts it from conntrack.
fn node_local_cache_answers_while_it_is_there(lab: &Lab) -> Result<()> {
    let (node, pod, backend) = (
        lab.node(0),
        lab.add_pod("client", 0)?,
        lab.add_pod("dns", 1)?,
    );
    let dns = lab.publish(
        lab.service("dns")
            .on_port(TARGET_PORT)
            .backends(&[&backend]),
    )?;
    let (to, clients): (_, [&Machine; _]) = (dns.cluster_ip(), [&pod, node]);
    let _cache = node.serve(node.name(), dns.cluster_ips())?;

    await_ownership(lab, &pod, to)?;
    bind_on_a_device(node, "nodelocaldns", to)?;
    exempt_from_conntrack(node, "-A", to)?;
    all_of(&clients, |client| {
        eventually("the cache answers", || client.reaches(to, node))
    })?;

    exempt_from_conntrack(node, "-D", to)?;
    node.ip("link delete nodelocaldns")?;
    all_of(&clients, |client| {
        eventually("the backend answers", || client.reaches(to, &backend))
    })
}

fn leftover_ipvs_device_takes_nothing(lab: &Lab) -> Result<()> {
    let backend = lab.add_pod("backend", 1)?;
    let web = lab.service("web").backends(&[&backend]);
    bind_on_a_device(lab.node(0), "kube-ipvs0", web.cluster_ip())?;
    // An agent that serves this pod has heard of the older device too.
    let pod = lab.add_pod("client", 0)?;
    let web = lab.publish(web)?;

    let clients: [&Machine; _] = [&pod, lab.node(0)];
    all_of(&clients, |client| {
        client.reaches(web.cluster_ip(), &backend)
    })?;
    // The agent removes the device too, whenever it next looks.
    eventually("the device has gone", || {
        if lab.node(0).run("ip link")?.contains("kube-ipvs0") {
            lab.node(0).ip("link delete kube-ipvs0")?;
        }
        Ok(())
    })
}

/// A bridge with no ports does for a dummy device, which not every kernel has.
fn bind_on_a_device(node: &Machine, device: &str, socket: SocketAddr) -> Result<()> {
    let ip = socket.ip();
    node.ip(&format!(
        "link add {device} up type bridge\naddress add {ip} dev {device}"
    ))
}

fn exempt_from_conntrack(node: &Machine, verb: &str, socket: SocketAddr) -> Result<()> {
    let (ip, iptables) = (socket.ip(), Family::of(socket.ip()).iptables());
    ["PREROUTING -d", "OUTPUT -d", "OUTPUT -s"]
        .iter()
        .try_for_each(|rule| {
            node.run(&format!("{iptables} -t raw {verb} {rule} {ip} -j NOTRACK"))
                .map(drop)
        })
}
