//! Table `inet sluice` is saved, loaded, flushed and changed, as a node's other programs would.

use std::{
    io::{Read as _, Write as _},
    net::{Ipv4Addr, SocketAddr},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Frontend, Lab, Machine, Node, Pod, Protocol, Scenario, Service, Shape,
    address::OUTSIDE_CLIENTS, eventually,
};
use nix::{
    libc,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use socket2::{Socket, Type};

use crate::support::operator::metric;

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [
        Scenario::new(listed_table_loads_again_and_serves).spoils_cluster(),
        Scenario::new(restart_commits_nothing_and_keeps_affinity).spoils_cluster(),
        Scenario::new(table_outlasts_a_storm_of_others_commits)
            .spoils_cluster()
            .long(),
        Scenario::new(damaged_rules_are_repaired_and_counted)
            .on_manifests()
            .spoils_cluster(),
    ];
    scenarios
        .map(|it| it.only(Shape::is_default).in_one_family())
        .into()
}

/// Services that use every part of the table between them.
struct Stage {
    client: Pod,
    backends: [Pod; 2],
    sticky: Service,
    others: [Service; 5],
}

impl Stage {
    fn new(lab: &Lab) -> Result<Self> {
        use_iptables(lab.node(0))?;
        let backends = [lab.add_pod("here", 0)?, lab.add_pod("there", 1)?];
        let service = |name| {
            let service = lab.service(name).dual_stack().exposed();
            service.backends(&[&backends[0], &backends[1]])
        };
        let by = |algorithm| service(algorithm).annotated("sluice/algorithm", algorithm);
        let ranges = Family::BOTH.map(|family| OUTSIDE_CLIENTS.get(family).to_string());
        let stage = Self {
            client: lab.add_pod("client", 0)?,
            sticky: service("sticky").with("sessionAffinity", "ClientIP"),
            others: [
                service("guarded").with("loadBalancerSourceRanges", json!(ranges)),
                service("local").with("externalTrafficPolicy", "Local"),
                service("direct").annotated("sluice/forwarding", "dsr"),
                by("round-robin"),
                by("maglev"),
            ],
            backends,
        };
        stage.services().try_for_each(|it| lab.apply(it))?;
        lab.apply(&lab.service("empty").dual_stack().exposed())?;
        lab.settle()?;
        eventually("the table has every part", || {
            let text = lab.node(0).run("nft list table inet sluice")?;
            for part in ["direct-return6", "sources/", "numgen inc", "loopback-input"] {
                ensure!(text.contains(part), "it lacks {part}");
            }
            Ok(())
        })?;
        lab.settle()?;
        stage.is_served(lab)?;
        Ok(stage)
    }

    fn services(&self) -> impl Iterator<Item = &Service> {
        self.others.iter().chain([&self.sticky])
    }

    fn is_served(&self, lab: &Lab) -> Result<()> {
        let node: &Machine = lab.node(0);
        for service in self.services() {
            let mut paths = vec![(node, (Ipv4Addr::LOCALHOST, service.node_port()).into())];
            for family in Family::BOTH {
                let at = |frontend| service.at_in(frontend, family);
                paths.extend([
                    (node, at(Frontend::ClusterIp)),
                    (&self.client, at(Frontend::ClusterIp)),
                    (&lab.outside_client, at(Frontend::NodePort(0))),
                    (&lab.outside_client, at(Frontend::LoadBalancer)),
                ]);
            }
            for (client, to) in paths {
                for protocol in Protocol::BOTH {
                    client
                        .ask(protocol, to)
                        .context(service.name().to_owned())?;
                }
            }
        }
        Ok(())
    }
}

/// Makes iptables' NAT chains, as a CNI would, and waits for Sluice's rules in them.
fn use_iptables(node: &Node) -> Result<()> {
    for family in Family::BOTH {
        for chain in ["PREROUTING", "OUTPUT", "POSTROUTING"] {
            node.run(&format!("{} -t nat -A {chain} -p 253", family.iptables()))?;
        }
    }
    eventually("the table relies on iptables in each family", || {
        for chain in ["nat-prerouting", "nat-output"] {
            let rules = node.run(&format!("nft list chain inet sluice {chain}"))?;
            ensure!(rules.matches("meta mark set").count() == 2, "{rules}");
        }
        let rules = node.run("nft --terse list table inet sluice")?;
        ensure!(!rules.contains("masquerad"), "{rules}");
        Ok(())
    })
}

fn load(node: &Node, text: &str) -> Result<()> {
    let mut nft = Command::new("nft");
    let text = format!("flush ruleset\n{text}");
    node.output(nft.args(["-f", "/dev/stdin"]), &text).map(drop)
}

fn listed_table_loads_again_and_serves(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    let list = || node.run("nft list table inet sluice");

    // With no agent, the rules in iptables that the table relies on must be restored too.
    node.agent.stop()?;
    let saved = Family::BOTH.map(|family| node.run(&format!("{}-save", family.iptables())));
    let text = list()?;
    load(node, &text)?;
    for (family, rules) in Family::BOTH.into_iter().zip(saved) {
        let mut restore = Command::new(format!("{}-restore", family.iptables()));
        node.output(&mut restore, &rules?)?;
    }
    stage.is_served(lab).context("with no agent")?;

    node.agent.start()?;
    stage.is_served(lab).context("with a new agent")?;
    load(node, &text)?;
    eventually("the table works without iptables", || {
        let rules = node.run("nft list chain inet sluice masquerading")?;
        ensure!(rules.matches("masquerade").count() == 2, "{rules}");
        Ok(())
    })?;
    stage.is_served(lab).context("under the agent")?;
    let late = lab.service("late").backends(&[&stage.backends[1]]);
    lab.apply(&late)?;
    eventually("the agent can change the loaded table", || {
        stage
            .client
            .glance(Protocol::Udp, late.cluster_ip())?
            .answer()
    })?;

    node.agent.stop()?;
    load(node, &list()?)?;
    stage.is_served(lab).context("with the table alone")
}

/// The number of commits to nftables, which `nft` does not show.
fn generation(node: &Node) -> Result<u32> {
    const GET_GENERATION: u16 = 10 << 8 | 16;
    node.enter(|| {
        let protocol = Some(libc::NETLINK_NETFILTER.into());
        let mut socket = Socket::new(libc::AF_NETLINK.into(), Type::DGRAM, protocol)?;
        let (length, is_request) = (20_u32.to_ne_bytes(), 1_u16.to_ne_bytes());
        let kind = GET_GENERATION.to_ne_bytes();
        socket.send(&[&length[..], &kind, &is_request, &[0; 12]].concat())?;
        let mut reply = [0; 256];
        ensure!(socket.read(&mut reply)? >= 28 && reply[4..6] != 2_u16.to_ne_bytes());
        // The first attribute follows netlink's header and netfilter's.
        Ok(u32::from_be_bytes(reply[24..28].try_into()?))
    })
}

fn restart_commits_nothing_and_keeps_affinity(lab: &Lab) -> Result<()> {
    let (node, stage) = (lab.node(0), Stage::new(lab)?);
    // By chance, all of these would keep their backends in one of 4,096 restarts.
    let mut strangers = Vec::new();
    for n in 0..6 {
        strangers.push(lab.add_pod(&format!("sticking-{n}"), 0)?);
    }
    let backends = || -> Result<Vec<_>> {
        let ask = |pod: &Pod, family| {
            let to = stage.sticky.at_in(Frontend::ClusterIp, family);
            Ok(pod.ask(Protocol::Tcp, to)?.backend)
        };
        let of_pod = |pod| Family::BOTH.map(|family| ask(pod, family));
        strangers.iter().flat_map(of_pod).collect()
    };
    let chosen = backends()?;
    node.agent.stop()?;
    let before = generation(node)?;

    node.agent.start()?;
    stage.is_served(lab)?;
    ensure!(backends()? == chosen, "a client has another backend");
    node.agent.stop()?;
    let commits = generation(node)? - before;
    ensure!(commits == 0, "the restart made {commits} commits");
    node.run("nft add table inet other")?;
    ensure!(generation(node)? == before + 1, "commits are not counted");
    Ok(())
}

/// Each commit interrupts a reading of the table. One that was made anew would lose all affinity.
fn table_outlasts_a_storm_of_others_commits(lab: &Lab) -> Result<()> {
    const STORM: Duration = Duration::from_secs(8);
    let node = lab.node(0);
    let backends = [lab.add_pod("a", 0)?, lab.add_pod("b", 0)?];
    for n in 0..200 {
        let service = lab.service(&format!("sticky-{n}"));
        let service = service.with("sessionAffinity", "ClientIP");
        lab.apply(&service.backends(&[&backends[0], &backends[1]]))?;
    }
    lab.settle()?;
    let handle = || {
        let listing = node.run("nft --terse --handle list table inet sluice")?;
        anyhow::Ok(listing.lines().next().context("no table")?.to_owned())
    };
    let before = handle()?;
    let mut nft = Command::new("nft");
    nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null());
    let (mut nft, first) = (node.enter(|| Ok(nft.spawn()?))?, generation(node)?);
    let mut input = nft.stdin.take().context("no pipe")?;
    thread::scope(|scope| {
        let restart = scope.spawn(|| {
            thread::sleep(STORM);
            node.agent.kill().and_then(|()| node.agent.start())
        });
        while !restart.is_finished() {
            writeln!(input, "add table netdev other\ndelete table netdev other")?;
            thread::sleep(Duration::from_micros(200));
        }
        restart.join().expect("a restart never panics")
    })?;
    nft.kill()?;
    nft.wait()?;
    ensure!(generation(node)? - first > 1000, "that was no storm");
    lab.settle()?;
    ensure!(handle()? == before, "the table has been made anew");
    Ok(())
}

fn damaged_rules_are_repaired_and_counted(lab: &Lab) -> Result<()> {
    let node = lab.node(0);
    let backend = lab.add_pod("backend", 0)?;
    let to = lab
        .publish(lab.service("dns").backends(&[&backend]))?
        .cluster_ip();
    use_iptables(node)?;
    ensure!(repairs(lab)? == 0.0, "new chains count as damage");
    let (family, address, port) = (lab.family, to.ip(), to.port());
    let frontends = family.pick("frontends4", "frontends6");
    let damages = [
        format!("{} -t nat -F", family.iptables()),
        "nft flush table inet sluice".to_owned(),
        format!("nft delete element inet sluice {frontends} {{ {address} . udp . {port} }}"),
        "nft insert rule inet sluice services accept".to_owned(),
        "nft flush ruleset".to_owned(),
    ];
    // A pod that has just been answered would reuse that verdict, and notice nothing.
    let clients = (0..damages.len()).map(|n| lab.add_pod(&format!("client-{n}"), 0));
    let clients = clients.collect::<Result<Vec<_>>>()?;
    for (damage, client) in damages.into_iter().zip(&clients) {
        is_repaired(lab, &damage, client, to, &backend).context(damage)?;
    }
    Ok(())
}

fn repairs(lab: &Lab) -> Result<f64> {
    metric(lab, "sluice_node_repairs_total{kind=\"rule\"}")
}

fn is_repaired(
    lab: &Lab,
    damage: &str,
    client: &Machine,
    to: SocketAddr,
    backend: &Machine,
) -> Result<()> {
    let (node, socket, before) = (lab.node(0), client.udp(lab.family)?, repairs(lab)?);
    // The agent is held, so that the client surely asks in the gap.
    let agent = Pid::from_raw(node.agent.pid()?.try_into()?);
    kill(agent, Signal::SIGSTOP)?;
    let in_the_gap = node.run(damage).and_then(|_| socket.glance(to));
    kill(agent, Signal::SIGCONT)?;
    ensure!(in_the_gap?.answer().is_err(), "that did no harm");

    eventually("the same socket is answered", || {
        socket.glance(to)?.answered_by(backend)
    })?;
    eventually("the repair is counted", || {
        ensure!(repairs(lab)? > before, "it is not");
        Ok(())
    })?;
    client.reaches(to, backend)
}
