//! One of two clusters that differ in nothing but the proxy of `node-0`.
//!
//! `node-1` has no proxy, so whatever a client observes is the work of that one and its firewall.

use std::{
    env,
    fmt::Write,
    net::{Ipv4Addr, Ipv6Addr},
    os::unix::fs::symlink,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Cluster, Family, Machine, Node, Pod, Proxy, Server, UPLINK,
    address::{Addresses, GATEWAY, pod_subnet},
    scratch, tool,
    twins::route_services,
};

use serde_json::json;

use crate::{
    case::Setting,
    path::{CLIENT_POD, Client, FAR_POD, NEAR_POD, pod_at},
    rule::{DETOUR_FOR_ALL, DETOUR_FOR_FAR_PODS, Iptables, Table},
};

/// The backends count a datagram of this length, and drop it.
pub const IGNORED: [u8; 200] = [0; _];

pub struct World {
    _servers: [Server; 2],
    _detour: Machine,
    pub client: Pod,
    pub near: Pod,
    pub far: Pod,
    pub cluster: Cluster,
}

impl World {
    pub fn new(cluster: Cluster, setting: Setting) -> Result<Self> {
        let node = cluster.node(0);
        let add_pod = |name, place: (u8, u16)| {
            let pod = cluster.node(place.0.into()).plug_pod(name)?;
            ensure!(pod.addresses() == pod_at(place), "{name} is elsewhere");
            Ok(pod)
        };
        let loopback = Addresses {
            v4: Ipv4Addr::LOCALHOST,
            v6: Ipv6Addr::LOCALHOST,
        };
        let world = Self {
            // Redirected flows end at these, or at the node's own server.
            _servers: [
                node.serve("loopback", loopback)?,
                node.serve("gateway", pod_subnet(0).host(GATEWAY))?,
            ],
            _detour: add_detour(node)?,
            client: add_pod("client", CLIENT_POD)?,
            near: add_pod("near", NEAR_POD)?,
            far: add_pod("far", FAR_POD)?,
            cluster,
        };
        for family in Family::BOTH {
            route_services(&world.cluster, family)?;
            let (iptables, length) = (family.iptables(), IGNORED.len());
            for backend in [&world.near, &world.far] {
                backend.run(&format!(
                    "{iptables} -A INPUT -p udp -m length --length {length}: -j DROP"
                ))?;
            }
        }
        world.start_afresh(setting)?;
        Ok(world)
    }

    pub fn node(&self) -> &Node {
        self.cluster.node(0)
    }

    pub fn machine(&self, client: Client) -> &Machine {
        match client {
            Client::Pod => &self.client,
            Client::Host => self.node(),
            Client::Outside => &self.cluster.outside_client,
        }
    }

    /// How many [`IGNORED`] datagrams have reached the backends.
    pub fn ignored(&self, family: Family) -> Result<u64> {
        let count = |backend: &Pod| {
            let rule = backend.run(&format!("{} -nvxL INPUT 1", family.iptables()))?;
            let packets = rule.split_whitespace().next().context("no rule")?;
            anyhow::Ok(packets.parse::<u64>()?)
        };
        Ok(count(&self.near)? + count(&self.far)?)
    }

    pub fn run(&self, commands: &[String]) -> Result<()> {
        let mut shell = Command::new("sh");
        let script = commands.join("\n");
        self.node().output(shell.arg("-e"), &script).map(drop)
    }

    /// Starts the proxy on a node that has every table and built-in chain already, and the CNI's
    /// rules and the kubelet's hint in `iptables`.
    ///
    /// The back ends' chains have equal priorities, so the kernel orders them by their age. They
    /// are made in the same order in each world.
    fn start_afresh(&self, Setting { iptables, mode, .. }: Setting) -> Result<()> {
        let node = self.node();
        node.agent
            .configure(&json!({ "mode": mode.name(), mode.name(): { "minSyncPeriod": "1ms" } }))?;
        let is_sluice = matches!(node.agent.proxy(), Proxy::Sluice { .. });
        node.agent.kill()?;
        if is_sluice {
            node.sluice("cleanup")?;
        }
        let [v4, v6] = Family::BOTH.map(|family| node.run(&format!("{}-save", family.iptables())));
        node.run("nft flush ruleset")?;
        for (family, saved) in Family::BOTH.into_iter().zip([v4?, v6?]) {
            let restore = |back_end: Iptables, rules: &str| {
                let mut restore = Command::new(format!("{}-restore", back_end.program(family)));
                node.output(restore.arg("--noflush"), rules)
            };
            for back_end in [Iptables::Legacy, Iptables::Nft] {
                restore(back_end, &empty_tables(back_end == iptables)?)?;
            }
            restore(iptables, "*mangle\n:KUBE-IPTABLES-HINT - [0:0]\nCOMMIT\n")?;
            let of_the_cni = saved
                .split_inclusive('\n')
                .filter(|it| !it.contains("KUBE-"));
            restore(iptables, &of_the_cni.collect::<String>())?;
        }
        if is_sluice {
            node.agent.start()
        } else {
            node.agent.start_as(&mut kube_proxy(node, iptables)?)
        }
    }
}

/// Input for `iptables-restore`.
fn empty_tables(with_nat: bool) -> Result<String> {
    let mut text = String::new();
    for table in Table::ALL {
        if table != Table::Nat || with_nat {
            writeln!(text, "*{}", table.name())?;
            for hook in table.hooks() {
                writeln!(text, ":{} ACCEPT [0:0]", hook.name())?;
            }
            writeln!(text, "COMMIT")?;
        }
    }
    Ok(text)
}

/// kube-proxy uses the back end that it finds under the name `iptables`.
fn kube_proxy(node: &Node, iptables: Iptables) -> Result<Command> {
    let folder = scratch(&format!("iptables-{}", node.netns().replace('/', "-")))?;
    for family in Family::BOTH {
        for verb in ["", "-save", "-restore"] {
            let link = folder.join(format!("{}{verb}", family.iptables()));
            symlink(tool(&iptables.program(family))?, link)?;
        }
    }
    let mut command = Command::new("env");
    command
        .arg(format!("PATH={}:{}", folder.display(), env::var("PATH")?))
        .arg(tool("kube-proxy")?)
        .arg(format!("--config={}", node.agent.config_file().display()))
        .arg(format!("--hostname-override={}", node.name()));
    Ok(command)
}

/// A second link, which only policy routing leads to. The machine at its end has the far pod's
/// addresses and forwards nothing, so each answer tells which way its question went.
fn add_detour(node: &Node) -> Result<Machine> {
    let detour = Machine::new("detour", pod_at(FAR_POD))?;
    node.ip(&format!(
        "link add detour up type veth peer name {UPLINK} netns {}",
        detour.netns()
    ))?;
    node.sysctl(&[("net/ipv4/conf/detour/rp_filter", "2")])?;
    detour.ip(&format!("link set {UPLINK} up"))?;
    for family in Family::BOTH {
        let (link, length) = family.pick(("192.168.7.", 24), ("fd00:7::", 64));
        let (all, far_pods) = (family.unspecified(), pod_subnet(FAR_POD.0).get(family));
        node.ip(&format!(
            "address add {link}1/{length} dev detour
             route add {all}/0 via {link}2 table {DETOUR_FOR_ALL}
             route add {far_pods} via {link}2 table {DETOUR_FOR_FAR_PODS}"
        ))?;
        detour.ip(&format!(
            "address add {link}2/{length} dev {UPLINK}
             address add {} dev {UPLINK}
             route add {all}/0 via {link}1",
            detour.address(family),
        ))?;
    }
    Ok(detour)
}
