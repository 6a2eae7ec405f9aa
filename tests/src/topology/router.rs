//! The router, which is also the switch of the nodes' LAN.

use std::{
    ops::Deref,
    process::Command,
    sync::atomic::{AtomicU8, Ordering},
};

use anyhow::Result;

use super::{FORWARDING, set_bridge_netfilter};
use crate::{
    Family, Machine, UPLINK,
    address::{
        self, API_SERVER, CLUSTER_IPS, EXTERNAL_IPS, GATEWAY, LOAD_BALANCER_IPS, NODES, Subnet,
    },
    daemon::output_of,
};

/// The router's address on its link to the lab's own namespace, where the API server runs.
const TOWARD_API: &str = "192.0.2.2";

pub struct Router(Machine);

impl Router {
    pub(crate) fn new() -> Result<Self> {
        let router = Self::unlinked()?;
        router.link_to_api()?;
        Ok(router)
    }

    /// Another router for the same addresses, which it hides from the API server behind its own.
    pub(crate) fn twin() -> Result<Self> {
        static HOST: AtomicU8 = AtomicU8::new(3);
        let host = HOST.fetch_add(1, Ordering::Relaxed);
        let router = Self::unlinked()?;
        lab_ip(&format!(
            "link add twin{host} up type veth peer name api netns {}
             route add 192.0.2.{host} dev twin{host}",
            router.netns(),
        ))?;
        router.ip(&format!(
            "link set api up\naddress add 192.0.2.{host} peer {API_SERVER} dev api"
        ))?;
        router.run("iptables -t nat -A POSTROUTING -o api -j MASQUERADE")?;
        router.run(&format!(
            "iptables -t raw -A PREROUTING ! -s {API_SERVER} ! -d {API_SERVER} -j NOTRACK"
        ))?;
        Ok(router)
    }

    /// Routes LoadBalancer IPs and externalIPs to the first node. It knows nothing of pods.
    fn unlinked() -> Result<Self> {
        let address = NODES.host(GATEWAY);
        let router = Self(Machine::new("router", address)?);
        router.sysctl(FORWARDING)?;
        router.sysctl(&[
            ("net/ipv4/conf/all/send_redirects", "0"),
            ("net/ipv4/conf/default/send_redirects", "0"),
        ])?;
        set_bridge_netfilter(&router, false)?;
        router.ip(&format!(
            "link add lan address {} up type bridge mcast_snooping 0
             {}\n{}\n{}
             route add blackhole {}
             route add blackhole {}",
            address.mac_text(),
            NODES.assign(address, "lan"),
            LOAD_BALANCER_IPS.route_via(address::of_node(0)),
            EXTERNAL_IPS.route_via(address::of_node(0)),
            CLUSTER_IPS.get(Family::V4),
            CLUSTER_IPS.get(Family::V6),
        ))?;
        Ok(router)
    }

    /// The router's end of the wire to `machine`.
    pub fn port<'a>(&self, machine: &'a Machine) -> &'a str {
        machine.name()
    }

    pub fn join_lan(&self, node: &Machine) -> Result<()> {
        self.wire(node, NODES)?;
        self.ip(&format!("link set {} master lan", self.port(node)))
    }

    /// Makes a machine that is alone on `subnet`.
    pub(crate) fn outside_machine(&self, name: &str, subnet: Subnet) -> Result<Machine> {
        let machine = Machine::new(name, subnet.host(2))?;
        self.wire(&machine, subnet)?;
        self.ip(&subnet.assign(subnet.host(GATEWAY), self.port(&machine)))?;
        Ok(machine)
    }

    /// Has the port to `node` poll for frames, without which a veth loses its peer's `XDP_TX`.
    pub(crate) fn accept_xdp_from(&self, node: &Machine) -> Result<()> {
        self.run(&format!("ethtool --features {} gro on", self.port(node)))
            .map(drop)
    }

    fn wire(&self, machine: &Machine, subnet: Subnet) -> Result<()> {
        let (port, addresses) = (self.port(machine), machine.addresses());
        self.ip(&format!(
            "link add {port} up type veth peer name {UPLINK} address {} netns {}",
            addresses.mac_text(),
            machine.netns(),
        ))?;
        self.compute_checksums(port)?;
        machine.ip(&format!(
            "link set {UPLINK} up\n{}\n{}",
            subnet.assign(addresses, UPLINK),
            subnet.default_route(),
        ))
    }

    /// With offload, a veth's receiver trusts checksums that nobody has computed.
    fn compute_checksums(&self, port: &str) -> Result<()> {
        self.run(&format!("ethtool --features {port} tx off"))
            .map(drop)
    }

    fn link_to_api(&self) -> Result<()> {
        lab_ip(&format!(
            "link add router up type veth peer name api netns {}
             route add {} via {TOWARD_API} dev router onlink",
            self.netns(),
            NODES.get(Family::V4),
        ))?;
        self.ip(&format!(
            "link set api up\naddress add {TOWARD_API} peer {API_SERVER} dev api"
        ))
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // The kernel clears a namespace in its own time, and the next router needs the name.
        let _ = self.ip("link delete api");
    }
}

impl Deref for Router {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}

fn lab_ip(lines: &str) -> Result<()> {
    output_of(Command::new("ip").args(["-batch", "-"]), lines).map(drop)
}
