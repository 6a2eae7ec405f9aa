//! Devices that are stacked on others.

use anyhow::{Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine,
    address::{self, OUTSIDE_CLIENTS, pod_subnet},
};

use super::all_reach;

pub fn vlan_is_served(lab: &Lab) -> Result<()> {
    let stack = "link set wire0 up\nlink add link wire0 name top type vlan id 7";
    across(lab, stack, |_| Ok(()))
}

pub fn bond_is_served_through_a_failover(lab: &Lab) -> Result<()> {
    let stack = "link add top type bond mode active-backup
        link set wire0 master top
        link set wire1 master top";
    across(lab, stack, |remote| {
        let ends: [&Machine; _] = [lab.node(0), remote];
        ends.iter()
            .try_for_each(|end| end.ip("link set top type bond active_slave wire1"))
    })
}

pub fn status_says_that_xdp_does_nothing_on_a_bond(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    node.ip("link add idle type bond")?;
    node.agent.upgrade(&["--xdp=idle"])?;
    let status = node.sluice("status")?;
    ensure!(
        status.contains("it is a bond, and XDP sees only its members"),
        "{status}"
    );
    node.agent.upgrade(&[])?;
    node.ip("link delete idle")
}

/// Joins a machine to the first node by two wires, on which `stack` builds a device named `top` at
/// each end. The machine must be served, as a client and as a backend, before and after `change`.
fn across(lab: &Lab, stack: &str, change: impl Fn(&Machine) -> Result<()>) -> Result<()> {
    let node = lab.node(0);
    let (near, far) = (OUTSIDE_CLIENTS.host(100), OUTSIDE_CLIENTS.host(101));
    let remote = Machine::new("remote", far)?;
    for wire in ["wire0", "wire1"] {
        let netns = remote.netns();
        node.ip(&format!(
            "link add {wire} type veth peer name {wire} netns {netns}"
        ))?;
    }
    let ends: [(&Machine, _, _); _] = [(node, near, far), (&remote, far, near)];
    for (end, own, peer) in ends {
        let (own, peer) = (own.get(lab.family), peer.get(lab.family));
        end.ip(&format!(
            "{stack}\nlink set top up\naddress add {own} dev top\nroute add {peer} dev top"
        ))?;
    }
    remote.ip(&format!("route add default via {}", near.get(lab.family)))?;

    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let inward = lab.publish(lab.service("inward").exposed().backends(&[&backend]))?;
    let outward = lab.publish(lab.service("outward").backends(&[&remote]))?;
    let mut held = remote.connect(inward.at(Frontend::LoadBalancer))?;
    for is_changed in [false, true] {
        if is_changed {
            change(&remote)?;
        }
        remote.reaches(inward.at(Frontend::NodePort(0)), &backend)?;
        held.download(200_000)?.answered_by(&backend)?;
        held.upload(200_000)?.answered_by(&backend)?;
        pod.reaches(outward.cluster_ip(), &remote)?;
        node.reaches(outward.cluster_ip(), &remote)?;
    }
    node.ip("link delete top\nlink delete wire0\nlink delete wire1")
}

/// The nodes' pods reach each other as with Calico's default.
pub fn ipip_carries_services(lab: &Lab) -> Result<()> {
    let route_by = |way: &str| {
        [(0, 1), (1, 0)].into_iter().try_for_each(|(own, peer)| {
            let pods = pod_subnet(peer).get(Family::V4);
            let peer = address::of_node(peer).v4;
            lab.node(own)
                .ip(&format!("route replace {pods} via {peer} {way}"))
        })
    };
    lab.node(0).run("modprobe ipip")?;
    for index in 0..2 {
        let own = pod_subnet(index).host(0).v4;
        lab.node(index.into())
            .ip(&format!("link set tunl0 up\naddress add {own} dev tunl0"))?;
    }
    route_by("dev tunl0 onlink")?;

    let (pod, backend) = (lab.add_pod("client", 0)?, lab.add_pod("backend", 1)?);
    let web = lab.publish(lab.service("web").exposed().backends(&[&backend]))?;
    let clients: [&Machine; _] = [&pod, lab.node(0), &lab.outside_client];
    all_reach(lab, &clients, &web, &backend)?;
    // The tunnel's MTU is 20 bytes short of everybody's.
    for client in clients {
        let mut connection = client.connect(web.at(Frontend::LoadBalancer))?;
        connection.upload(200_000)?.answered_by(&backend)?;
        connection.download(200_000)?.answered_by(&backend)?;
    }
    let carried = lab
        .node(0)
        .run("cat /sys/class/net/tunl0/statistics/tx_bytes")?;
    ensure!(carried.trim().parse::<u32>()? > 600_000, "{carried} bytes");

    route_by("")?;
    (0..2).try_for_each(|index| {
        lab.node(index)
            .ip("address flush dev tunl0\nlink set tunl0 down")
    })
}
